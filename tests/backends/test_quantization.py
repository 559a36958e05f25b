"""The C quantizer against bitsandbytes, bit for bit."""

import itertools

import pytest
import torch

from gateway.backends import quantization
from gateway.backends.quantization import FourBit, bitsandbytes, quantize
from gateway.kernels.cpu import abi
from gateway.kernels.cpu.kernels import CpuKernels
from gateway.kernels.protocol import Quantized

WAYS = [FourBit(kind, double) for kind, double in itertools.product(["nf4", "fp4"], [False, True])]


def as_bitsandbytes_rounds(weight, how):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(weight, blocksize=64, compress_statistics=how.double, quant_type=how.kind)
    state.dtype = torch.float32
    return functional.dequantize_4bit(codes, state)


@pytest.mark.parametrize("level", abi.supported_levels())
@pytest.mark.parametrize("how", WAYS, ids=str)
def test_the_kernel_is_used_and_gives_the_same_weights(level, how):
    assert quantization._rounds_alike(level, how)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        weight = torch.randn(333, 704, generator=torch.Generator().manual_seed(1)) / 50
        weight[0], weight[1, :64], weight[2, 5] = 0, 1e-39, 40
        ours = quantize(weight.to(dtype), how, CpuKernels(level, dtype))
        expected = as_bitsandbytes_rounds(weight.to(dtype), how)
        assert torch.equal(ours.decode(), expected)


def test_a_nan_is_not_rounded_away():
    weight = torch.ones(2, 64)
    weight[1, 3] = torch.nan
    rounded = quantize(weight, FourBit("nf4", False), CpuKernels("avx2", torch.float32)).decode()
    assert rounded.isnan().any(1).tolist() == [False, True]


def test_bitsandbytes_takes_over_where_the_kernel_rounds_otherwise(monkeypatch):
    own = CpuKernels.quantize

    def shifted(self, weight, table):
        return Quantized((rounded := own(self, weight, table)).codes, rounded.scales * 1.0000002, table)

    monkeypatch.setattr(CpuKernels, "quantize", shifted)
    monkeypatch.setattr(quantization, "_rounds_alike", quantization._rounds_alike.__wrapped__)
    weight = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
    ours = quantize(weight, WAYS[0], CpuKernels("avx2", torch.float32))
    assert torch.equal(ours.decode(), as_bitsandbytes_rounds(weight, WAYS[0]))
