"""Adjusted logits to tokens: temperature, top_k, top_p and min_p, and then a walk over the vocabulary in id order.

Weights are relative to the likeliest token's, which is 1; so min_p is a floor as it stands.
"""

import math

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from gateway.core.generation import SamplingParams
from gateway.runtime.transfer import upload

Row = NDArray[numpy.float32]

_GREEDY_BELOW = 1e-5
_BLOCK = 256
_HOTTEST = 1e20  # a float32, and low enough to leave a ban in force


def on_host(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> Tensor:
    """Row by row, so that each stays in the core's cache, and only as much of it is sorted as can matter."""
    with numpy.errstate(over="ignore"):  # a ban over a low temperature
        return torch.tensor([_draw_row(*row) for row in zip(logits.numpy(), params, uniforms, strict=True)])


def _draw_row(logits: Row, params: SamplingParams, uniform: float) -> int:
    best = int(logits.argmax())
    if params.temperature < _GREEDY_BELOW or not math.isfinite(logits[best]):
        return best
    if 0 < params.top_k < len(logits):
        ids = numpy.flatnonzero(logits >= numpy.partition(logits, -params.top_k)[-params.top_k])
        weights = _weights(logits[ids], logits[best], params.temperature)
        total = float(numpy.sort(weights)[-params.top_k :].sum(dtype=numpy.float64))
    else:
        weights = _weights(logits, logits[best], params.temperature)
        if params.top_p >= 1 and not params.min_p:
            return _walk(weights, uniform)
        total = float(weights.sum())
        # The tokens below this weigh less, all together, than top_p leaves out.
        ids = numpy.flatnonzero(weights >= min(max((1 - params.top_p) * total / len(weights), params.min_p), 1))
        weights = weights[ids]
    floor = params.min_p
    if params.top_p < 1:
        falling = numpy.sort(weights)[::-1]
        enough = falling.cumsum(dtype=numpy.float64).searchsorted(params.top_p * total)
        floor = max(floor, falling[min(int(enough), len(falling) - 1)])
    return int(ids[_walk(weights * (weights >= floor), uniform)])


def _weights(logits: Row, top: float, temperature: float) -> Row:
    weights = logits - top
    weights /= min(temperature, _HOTTEST)
    numpy.exp(weights, out=weights)
    return weights


def _walk(weights: Row, uniform: float) -> int:
    """Finds the block first, since a running sum is slow. It never ends on a weight of 0."""
    start = 0
    if len(weights) > _BLOCK:
        ends = numpy.add.reduceat(weights, numpy.arange(0, len(weights), _BLOCK)).cumsum(dtype=numpy.float64)
        block = int(ends.searchsorted(target := uniform * ends[-1], "right"))
        before = ends[block - 1] if block else 0
        start, uniform = block * _BLOCK, min((target - before) / (ends[block] - before), 1 - 2**-40)
    ends = weights[start : start + _BLOCK].cumsum(dtype=numpy.float64)
    return start + int(ends.searchsorted(uniform * ends[-1], "right"))


def on_device(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> Tensor:
    """All rows at once, and never waiting for the device."""
    drawn = [row for row, own in enumerate(params) if own.temperature >= _GREEDY_BELOW]
    if len(drawn) == len(params):
        return _draw(logits, params, uniforms)
    tokens = logits.argmax(1)
    if drawn:
        rows = upload(drawn, logits.device)
        tokens.index_copy_(0, rows, _draw(logits[rows], [params[i] for i in drawn], [uniforms[i] for i in drawn]))
    return tokens


def _draw(logits: Tensor, params: list[SamplingParams], uniforms: list[float]) -> Tensor:
    settings = [(min(p.temperature, _HOTTEST), p.min_p, uniform) for p, uniform in zip(params, uniforms, strict=True)]
    temperature, floor, uniform = upload(settings, logits.device, torch.float32).T[..., None]
    weights = (logits - logits.amax(1, keepdim=True)).div_(temperature).exp_()
    if any(p.top_k or p.top_p < 1 for p in params):
        floor = torch.maximum(floor, _least_kept(weights, params))
    # Summed as integers. A GPU's sums of floats vary in their last bits, and could step up at a weight of 0.
    cumulative = weights.masked_fill_(weights < floor, 0).mul_(2.0**32).long().cumsum_(1)
    drawn = (uniform.double() * cumulative[:, -1:]).long()
    return torch.searchsorted(cumulative, drawn, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)


def _least_kept(weights: Tensor, params: list[SamplingParams]) -> Tensor:
    """The smallest weight that top_k and top_p keep in each row, [rows, 1]."""
    vocabulary, device = weights.shape[1], weights.device
    limits = [p.top_k if p.top_k < vocabulary else 0 for p in params]
    sorts = any(p.top_p < 1 and not limit for p, limit in zip(params, limits, strict=True))
    candidates = vocabulary if sorts else max(1, *limits)
    top_k = upload(limits, device)[:, None]
    top_p = upload([p.top_p for p in params], device, torch.float32)[:, None]

    best = (weights.sort(descending=True) if sorts else weights.topk(candidates)).values
    mass = best.cumsum(1)
    last = torch.where(top_k > 0, top_k, candidates) - 1
    wanted = top_p * torch.where(top_k > 0, mass.gather(1, last), weights.sum(1, keepdim=True))
    enough = torch.searchsorted(mass, wanted)
    return best.gather(1, torch.where(top_p < 1, enough.minimum(last), last)) * ((top_k > 0) | (top_p < 1))
