"""Proves the CUDA path on a GPU, with no network: scripts/gpu-check [--device cuda:N] [--device cpu --tiny]

Exits with 1 if a kernel, a graph or a logprob is wrong. Speeds are reported beside their aims.
"""

import argparse
import logging
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_check import correctness, speed
from benchmarks.gpu_check.models import make_model
from benchmarks.gpu_check.table import Table
from gateway.backends.placement import choose_device
from gateway.backends.quantization import bitsandbytes
from gateway.core.errors import LoadError, one_line
from gateway.runtime.machine import return_freed_memory
from tests.support.real_shapes import REAL_SHAPES

LAST_START = 6.5 * 60  # seconds after which no further speed run begins; --tiny runs all, however slow the machine
TINY = {"vocab_size": 400, "intermediate_size": 64, "num_hidden_layers": 3, "num_key_value_heads": 1}
TINY |= {"hidden_size": 128, "num_attention_heads": 1}  # heads keep their size, which the RoPE factors depend on


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tiny", action="store_true", help="tiny models; on a CPU, through Triton's interpreter")
    given, start = parser.parse_args(), time.monotonic()
    try:
        device = choose_device(given.device)
    except LoadError as error:
        raise SystemExit(f"error: {error} Then add --tiny.") from None
    on_gpu = device.type == "cuda"
    if not on_gpu and not given.tiny:
        raise SystemExit("error: on a CPU, add --tiny.")
    logging.basicConfig(format="%(levelname)s: %(message)s")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    bitsandbytes()

    dtype = torch.bfloat16 if on_gpu and torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    rated, copied = speed.bandwidth(device)
    limit = max(rated, copied)
    machine = torch.cuda.get_device_name(device) if on_gpu else "A CPU, not a GPU"
    print(f"{machine}: limit {limit / 1e9:.0f} GB/s, copies {copied / 1e9:.0f}; {dtype}; torch {torch.__version__}\n")
    table = Table()

    with tempfile.TemporaryDirectory() as folder:
        models = []
        for name in ("Llama-3.1-8B", "Phi-4-mini"):
            model_type, settings = REAL_SHAPES[name]
            label, settings = (f"tiny {model_type}", settings | TINY) if given.tiny else (name, settings)
            models.append(make_model(label, model_type, settings, Path(folder, name), device, dtype))
        check = partial(correctness.check, device=device, tiny=given.tiny)
        measure = partial(speed.measure, device=device, dtype=dtype, limit=limit, tiny=given.tiny)
        for stage, name in ((check, "correctness"), (measure, "speed")):
            for model, quantize in ((model, quantize) for model in models for quantize in (None, "nf4")):
                label = f"{model.name}, {quantize or '16-bit'}"
                if stage is measure and not given.tiny and time.monotonic() - start > LAST_START:
                    table.row(label, name, verdict="not run: out of time")
                    continue
                try:
                    stage(table, model, quantize)
                except Exception as error:
                    if stage is measure and isinstance(error, LoadError) and "not enough memory" in str(error):
                        table.row(label, name, verdict="not run: too large for this card")
                    else:
                        traceback.print_exc()
                        table.require(False, label, name, one_line(error))
                return_freed_memory()

    print(f"\n{table.failures} failed, in {time.monotonic() - start:.0f} s")
    return 1 if table.failures else 0


if __name__ == "__main__":
    sys.exit(main())
