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

    # The prompts, their adapters and the tokens to sample.
    if tiny:  # no row decodes alone, which is slow in the interpreter
        batches = [[(12, adapter, 2), (3, None, 2), (2, adapter, 2)]]
    else:  # as these end, the decodes go through every path
        rows = [
            (2500, adapter, 24),
            (300, None, 20),
            *((5 + n, adapter if n % 2 else None, 2 + n // 5) for n in range(70)),
        ]
        # Then the first alone, and the first two, for the smallest graphs over a long context.
        batches = [rows, rows[:1], rows[:2]]
    options = {"score_prompt": True, "temperature": 1, "top_p": 0.9}
    runs = {"off": [], "on": []}
    for graphs, results in runs.items():
        if graphs == "on":
            captured = engine.runner.capture()
            table.require(captured, label, "graphs are captured", "yes" if captured else "no")
        for batch in batches:
            requests = [
                engine.request(oracle.tokens(size, seed), own, max_tokens=new, seed=seed, **options)
                for seed, (size, own, new) in enumerate(batch)
            ]
            results += zip(requests, engine.restart().run(*requests), strict=True)
    del engine
    return_freed_memory()

    reference = oracle.load(model.shallow, adapter, quantize, device=device)

    def distances(results: list, adapted: bool) -> list[float]:
        """The worst request's mean, over its prompt and over its sampled tokens: one mean of all would hide a path."""
        means = []
        for request, result in results:
            expected = oracle.logprobs(reference, request.prompt + result.tokens, adapted and bool(request.adapter))
            parts = slice(len(request.prompt) - 1), slice(len(request.prompt) - 1, None)
            means.append([oracle.distance(result.logprobs[part], expected[part]) for part in parts])
        return torch.tensor(means).amax(0).tolist()

    for graphs, results in runs.items():
        if error := next((result.error for _, result in results if result.error), None):
            table.require(False, label, f"logprob distance, graphs {graphs}", error)
            return
        prefill, decode = distances(results, adapted=True)
        measured = f"prefill {prefill:.4f}, decode {decode:.4f}"
        within = prefill <= oracle.HALF and decode <= oracle.HALF
        table.require(within, label, f"logprob distance, graphs {graphs}", measured, f"at most {oracle.HALF}")
    moved = distances(runs["on"][:1], adapted=False)[0]
    table.require(
        moved > 2 * oracle.HALF,
        label,
        "the adapter's distance from its base",
        f"{moved:.2f}",
        f"above {2 * oracle.HALF}",
    )
