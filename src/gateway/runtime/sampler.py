"""Picks each row's next token.

The order is transformers': bias, penalties, bans, the grammar, temperature, top_k, top_p, min_p. A row draws one
number, from its seed and its position alone, and walks the vocabulary in id order. So no neighbour and no preemption
changes it.
"""

import functools
import hashlib
import math
import struct
from collections import Counter

import torch
from torch import Tensor

from gateway.core.generation import SamplingParams
from gateway.engine.sequence import Sequence
from gateway.runtime.transfer import upload, upload_bytes

_GREEDY_BELOW = 1e-5
_CANDIDATES = 64  # sorting a whole vocabulary takes longer than a small model's step
_HUGE = 1e30


def sample(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """`logits` is float32 [sequences, vocabulary], and is left unchanged. A row of NaN gives some valid id."""
    if adjusted := [row for row, sequence in enumerate(sequences) if _adjusts(sequence)]:
        logits = logits.clone()
        for row in adjusted:
            _adjust(logits[row], sequences[row])
    if guided := {row: sequence.guide for row, sequence in enumerate(sequences) if sequence.guide}:
        # On a GPU, the masks are worked out while it still runs the model.
        barred = _barred([guide.mask() for guide in guided.values()], logits.shape[1], logits.device)
        everyone = len(guided) == len(sequences)
        logits = barred.add_(logits) if everyone else logits.index_add(0, upload(list(guided), logits.device), barred)
    drawn = [row for row, sequence in enumerate(sequences) if sequence.params.temperature >= _GREEDY_BELOW]
    if len(drawn) == len(sequences):
        return _draw(logits, sequences)
    tokens = logits.argmax(1)
    if drawn:
        rows = upload(drawn, logits.device)
        tokens.index_copy_(0, rows, _draw(logits[rows], [sequences[row] for row in drawn]))
    return tokens


def _adjusts(sequence: Sequence) -> bool:
    params = sequence.params
    penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return bool(penalized or params.logit_bias or params.no_repeat_ngram_size or sequence.generated < params.min_tokens)


def _adjust(logits: Tensor, sequence: Sequence) -> None:
    params, device = sequence.params, logits.device

    def add(amounts: dict[int, float]) -> None:
        logits.index_add_(0, upload(list(amounts), device), upload(list(amounts.values()), device, torch.float32))

    if params.logit_bias:
        add(params.logit_bias)
    if (penalty := params.repetition_penalty) != 1:
        seen = upload(list(set(sequence.tokens)), device)
        values = logits[seen]
        logits.index_copy_(0, seen, torch.where(values < 0, values * penalty, values / penalty))
    if sequence.generated and (params.presence_penalty or params.frequency_penalty):
        counts = Counter(sequence.tokens[-sequence.generated :])
        add({token: -params.presence_penalty - params.frequency_penalty * count for token, count in counts.items()})
    banned = _would_repeat(sequence.tokens, params.no_repeat_ngram_size)
    if sequence.generated < params.min_tokens:
        banned |= params.stop_ids
    if banned:
        logits.index_fill_(0, upload(list(banned), device), -_HUGE)


def _barred(masks: list[bytearray], vocabulary: int, device: torch.device) -> Tensor:
    """Minus infinity where a mask's bit is clear: below a ban, which thus yields if it leaves a grammar nothing."""
    width = -(-vocabulary // 8)
    packed = upload_bytes(bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks), device)
    return _bits(device).index_select(0, packed.int()).view(len(masks), -1)[:, :vocabulary]


@functools.cache
def _bits(device: torch.device) -> Tensor:
    rows = [[0 if byte >> bit & 1 else -math.inf for bit in range(8)] for byte in range(256)]
    return upload(rows, device, torch.float32)


def _would_repeat(tokens: list[int], size: int) -> set[int]:
    """The tokens that would complete an n-gram of `size` that `tokens` already has."""
    if size < 2:
        return set(tokens if size else ())
    start, last = tokens[1 - size :], tokens[-1]
    ends = (end for end in range(size - 1, len(tokens)) if tokens[end - 1] == last)
    return {tokens[end] for end in ends if tokens[end + 1 - size : end] == start}


def _uniform(sequence: Sequence) -> float:
    """In [0, 1), and exact in float32."""
    digest = hashlib.blake2b(struct.pack("<QQ", sequence.params.seed, sequence.generated), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    params = [sequence.params for sequence in sequences]
    settings = [(s.params.temperature, s.params.min_p, _uniform(s)) for s in sequences]
    temperature, floor, uniform = upload(settings, logits.device, torch.float32).T[..., None]
    # Relative to the likeliest token, whose weight is 1; so min_p is a floor as it stands.
    weights = (logits - logits.amax(1, keepdim=True)).div_(temperature).exp_()
    if any(p.top_k or p.top_p < 1 for p in params):
        # A GPU sorts quickly, and would have to be waited for to learn that a few candidates were too few.
        sorts = logits.device.type != "cpu" and any(p.top_p < 1 and not 0 < p.top_k < _CANDIDATES for p in params)
        floor = torch.maximum(floor, _least_kept(weights, params, logits.shape[1] if sorts else _CANDIDATES))
    # Summed as integers. A GPU's sums of floats vary in their last bits, and could step up at a weight of 0.
    cumulative = weights.masked_fill_(weights < floor, 0).mul_(2.0**32).long().cumsum_(1)
    drawn = (uniform.double() * cumulative[:, -1:]).long()
    return torch.searchsorted(cumulative, drawn, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)


def _least_kept(weights: Tensor, params: list[SamplingParams], candidates: int) -> Tensor:
    """The smallest weight that top_k and top_p keep in each row, [rows, 1]."""
    vocabulary, device = weights.shape[1], weights.device
    limits = [p.top_k if p.top_k < vocabulary else 0 for p in params]
    candidates = min(max(candidates, *limits), vocabulary)
    top_k = upload(limits, device)[:, None]
    top_p = upload([p.top_p for p in params], device, torch.float32)[:, None]

    best = (weights.topk(candidates) if candidates < vocabulary else weights.sort(descending=True)).values
    mass = best.cumsum(1)
    last = torch.where(top_k > 0, top_k, candidates) - 1
    wanted = top_p * torch.where(top_k > 0, mass.gather(1, last), weights.sum(1, keepdim=True))
    enough = torch.searchsorted(mass, wanted)
    least = best.gather(1, torch.where(top_p < 1, enough.minimum(last), last)) * ((top_k > 0) | (top_p < 1))

    if device.type == "cpu" and candidates < vocabulary:
        short = ((enough == candidates) & (top_p < 1)).nonzero()[:, 0].tolist()
        if short:
            least[short] = _least_kept(weights[short], [params[row] for row in short], 16 * candidates)
    return least
