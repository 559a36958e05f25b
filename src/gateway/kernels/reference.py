"""The kernels in plain torch. They define what the others must compute, and run where no others do."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gateway.kernels.host_memory import lazy_zeros
from gateway.kernels.protocol import PAGE_SIZE, Batch, HeadNorms, Heads, LoraPart, Quantized, Weight

_WIDENED_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 27}  # weights; on a CPU, few enough to stay in its caches


def _runs(labels: Tensor) -> Iterator[tuple[int, slice]]:
    values, counts = labels.unique_consecutive(return_counts=True)
    start = 0
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        yield value, slice(start, start + count)
        start += count


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x.float(), weight.shape, weight, eps)


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin, half = batch.cos[:, None], batch.sin[:, None], batch.cos.shape[1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _split(qkv: Tensor, heads: Heads) -> Sequence[Tensor]:
    return qkv.view(len(qkv), -1, heads.dim).split_with_sizes([heads.queries, heads.keys, heads.keys], 1)


class ReferenceLinear:
    def __init__(self, weight: Weight, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self._weight = weight.to(device) if isinstance(weight, Quantized) else weight.to(device, copy=True)
        self._bias = None if bias is None else bias.to(device, copy=True)
        self._device, self._dtype = device, dtype
        self._loras: dict[int, list[LoraPart]] = {}

    def set_lora(self, slot: int, parts: Sequence[LoraPart]) -> None:
        def stored(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtype, copy=True)

        self._loras[slot] = [LoraPart(stored(part.a), stored(part.b), part.scale, part.offset) for part in parts]

    def apply(self, out: Tensor, x: Tensor, slots: Tensor | None = None) -> None:
        outputs, inputs = self._weight.shape
        step = max(1, _WIDENED_AT_ONCE[self._device.type] // inputs)
        for start in range(0, outputs, step):
            block = self._weight[start : start + step]
            dense = block.decode() if isinstance(block, Quantized) else block
            out[:, start : start + step] = functional.linear(x, dense.to(x.dtype))
        if self._bias is not None:
            out += self._bias
        if slots is None or not self._loras:
            return
        for slot, rows in _runs(slots):
            for part in self._loras.get(slot, ()):
                update = x[rows] @ part.a.to(x.dtype).T @ part.b.to(x.dtype).T
                out[rows, part.offset : part.offset + len(part.b)] += part.scale * update

    def lookup(self, out: Tensor, ids: Tensor) -> None:
        assert isinstance(self._weight, Tensor)
        out.copy_(self._weight[ids])


class ReferenceKernels:
    name = "reference"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        # torch's 16-bit products are very slow on most CPUs, so there the weights are widened.
        self._activations = torch.float32 if device.type == "cpu" else dtype

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, dtype=self._activations, device=self.device)

    def linear(self, weight: Weight, bias: Tensor | None = None, slots: int = 1) -> ReferenceLinear:
        return ReferenceLinear(weight, bias, self.device, self.dtype)

    def page_bytes(self, heads: Heads) -> int:
        return PAGE_SIZE * 2 * heads.keys * heads.dim * self.dtype.itemsize

    def cache(self, pages: int, heads: Heads) -> Tensor:
        shape = (pages, PAGE_SIZE, 2, heads.keys, heads.dim)
        if self.device.type == "cpu":
            return lazy_zeros(shape, self.dtype)
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, weight, eps))

    def rope_cache(self, qkv: Tensor, cache: Tensor, batch: Batch, heads: Heads, norms: HeadNorms | None) -> None:
        queries, keys, values = _split(qkv, heads)
        if norms:
            queries.copy_(_rms_norm(queries, norms.query, norms.eps))
            keys.copy_(_rms_norm(keys, norms.key, norms.eps))
        queries.copy_(_rotate(queries, batch))
        keys.copy_(_rotate(keys, batch))
        pages = batch.page_tables[batch.sequences, batch.positions // PAGE_SIZE]
        cache[pages, batch.positions % PAGE_SIZE] = torch.stack([keys, values], 1).to(self.dtype)

    def attention(self, out: Tensor, qkv: Tensor, cache: Tensor, batch: Batch, heads: Heads, window: int) -> None:
        queries = _split(qkv, heads)[0]
        for sequence, rows in _runs(batch.sequences):
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            pages = batch.page_tables[sequence, : -(-length // PAGE_SIZE)]
            keys, values = (
                cache[pages].flatten(0, 1)[:length].to(qkv.dtype).permute(1, 2, 0, 3)
            )  # [head, position, dim]
            distance = positions[:, None] - torch.arange(length, device=self.device)
            visible = (distance >= 0) & (distance < (window or length))
            attended = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2), keys[None], values[None], visible, enable_gqa=True
            )
            out[rows] = attended[0].transpose(0, 1).flatten(1)

    def gated(self, out: Tensor, gate_up: Tensor) -> None:
        gate, up = gate_up.chunk(2, 1)
        torch.mul(functional.silu(gate), up, out=out)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step
