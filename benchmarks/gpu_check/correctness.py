"""The kernels against the reference, and the logprobs against transformers with PEFT."""

import torch

from benchmarks.gpu_check.models import RandomModel
from benchmarks.gpu_check.table import Table
from gateway.runtime.machine import return_freed_memory
from tests.support import oracle
from tests.support.engine import LocalEngine


def check(table: Table, model: RandomModel, quantize: str | None, device: torch.device, tiny: bool) -> None:
    label, adapter = f"{model.name}, {quantize or '16-bit'}", model.shallow_adapter
    engine = LocalEngine(model.shallow, [adapter], "triton", str(device), quantize=quantize)
    # Loading compares every kernel with the reference, and the name lists any that failed.
    table.require(engine.info.kernels == "triton", label, "each kernel against the reference", engine.info.kernels)

    # The prompts, their adapters and the tokens to sample: as these end, the decodes go through every path.
    rows = [(12, adapter, 3), (3, None, 2), (2, adapter, 2)]
    if not tiny:
        rows = [
            (2500, adapter, 24),
            (300, None, 20),
            *((5 + n, adapter if n % 2 else None, 2 + n // 5) for n in range(70)),
        ]
    runs = {}
    for graphs in ("off", "on"):
        if graphs == "on":
            captured = engine.runner.capture()
            table.require(captured, label, "graphs are captured", "yes" if captured else "no")
        requests = [
            engine.request(
                oracle.tokens(size, seed), own, max_tokens=new, score_prompt=True, temperature=1, top_p=0.9, seed=seed
            )
            for seed, (size, own, new) in enumerate(rows)
        ]
        runs[graphs] = list(zip(requests, engine.restart().run(*requests), strict=True))
    del engine
    return_freed_memory()

    reference = oracle.load(model.shallow, adapter, quantize, device=device)

    def distances(results: list, adapted: bool) -> tuple[float, float]:
        """Of the prompts' logprobs, and of the sampled tokens'."""
        prefill, decode = ([], []), ([], [])
        for request, result in results:
            expected, border = (
                oracle.logprobs(reference, request.prompt + result.tokens, adapted and bool(request.adapter)),
                len(request.prompt) - 1,
            )
            for pair, part in ((prefill, slice(border)), (decode, slice(border, None))):
                pair[0].extend(result.logprobs[part])
                pair[1].extend(expected[part])
        return oracle.distance(*prefill), oracle.distance(*decode)

    for graphs, results in runs.items():
        if error := next((result.error for _, result in results if result.error), None):
            table.require(False, label, f"logprob distance, graphs {graphs}", error)
            return
        prefill, decode = distances(results, adapted=True)
        measured = f"prefill {prefill:.4f}, decode {decode:.4f}"
        within = prefill <= oracle.HALF and decode <= oracle.HALF
        table.require(within, label, f"logprob distance, graphs {graphs}", measured, f"at most {oracle.HALF}")
    moved = distances([entry for entry in runs["on"] if entry[0].adapter], adapted=False)[0]
    table.require(
        moved > 2 * oracle.HALF,
        label,
        "the adapter's distance from its base",
        f"{moved:.2f}",
        f"above {2 * oracle.HALF}",
    )
