"""The C product beside torch's, for one prefill step through the layers of a 360M model. Run nothing else meanwhile."""

import statistics
import time
from collections.abc import Callable

import torch

from gateway.kernels.cpu import abi
from gateway.kernels.cpu.kernels import CpuKernels

ROWS = 256
SHAPES = [(1600, 960), (960, 960), (5120, 960), (960, 2560)] * 8  # more weights than a cache holds


def steps(level: str, dtype: torch.dtype) -> list[Callable[[], object]]:
    """torch is spared the unpacking and the conversions that it would need in our place."""
    kernels = CpuKernels(level, dtype)
    weights = [torch.randn(shape).to(dtype) for shape in SHAPES]
    x = {inputs: kernels.buffer(ROWS, inputs).normal_() for _, inputs in SHAPES}
    out = {outputs: kernels.buffer(ROWS, outputs) for outputs, _ in SHAPES}
    plain = {inputs: tensor.to(dtype).contiguous() for inputs, tensor in x.items()}
    products = [(kernels.linear(weight), *weight.shape) for weight in weights]
    return [
        lambda: [product.apply(out[outputs], x[inputs]) for product, outputs, inputs in products],
        lambda: [(plain[weight.shape[1]] @ weight.T).shape for weight in weights],
    ]


def seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


if __name__ == "__main__":
    best, work = abi.supported_levels()[0], 2e-9 * ROWS * sum(outputs * inputs for outputs, inputs in SHAPES)
    for dtype in [torch.bfloat16] * (best == "avx512_bf16") + [torch.float32]:
        sides = steps(best, dtype)
        rounds = [[seconds(step) for step in sides] for _ in range(15)]
        ours, theirs = (work / statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{dtype}, {best}: {ours:.0f} GFLOP/s against torch's {theirs:.0f}, a ratio of {ours / theirs:.2f}")
