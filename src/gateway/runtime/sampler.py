"""Picks each row's next token.

The order is transformers': bias, penalties, temperature, top_k, top_p, min_p. A row draws one number, from its seed
and its position alone, and walks the vocabulary in id order. So neither its neighbours nor a preemption changes it.
"""

import hashlib
import struct

import torch
from torch import Tensor

from gateway.core.generation import SamplingParams
from gateway.engine.sequence import Sequence

_GREEDY_BELOW = 1e-5
_CANDIDATES = 64  # sorting a whole vocabulary takes longer than a small model's step
_HUGE = 1e30


def sample(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """`logits` is float32 [sequences, vocabulary], and is left unchanged."""
    if adjusted := [row for row, sequence in enumerate(sequences) if _adjusts(sequence)]:
        logits = logits.clone()
        for row in adjusted:
            _adjust(logits[row], sequences[row])
    drawn = [row for row, sequence in enumerate(sequences) if sequence.params.temperature >= _GREEDY_BELOW]
    if len(drawn) == len(sequences):
        tokens = _draw(logits, sequences)
    else:
        tokens = logits.argmax(1)
        if drawn:
            tokens[drawn] = _draw(logits[drawn], [sequences[row] for row in drawn])
    return tokens.tolist()


def _adjusts(sequence: Sequence) -> bool:
    params = sequence.params
    penalized = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    return bool(penalized or params.logit_bias or sequence.generated < params.min_tokens)


def _adjust(logits: Tensor, sequence: Sequence) -> None:
    params, device = sequence.params, logits.device
    if params.logit_bias:
        logits[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()), device=device)
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(sequence.tokens)), device=device)
        values = logits[seen]
        logits[seen] = torch.where(values < 0, values * params.repetition_penalty, values / params.repetition_penalty)
    if sequence.generated and (params.presence_penalty or params.frequency_penalty):
        output, counts = torch.tensor(sequence.tokens[-sequence.generated :], device=device).unique(return_counts=True)
        logits[output] -= params.presence_penalty + params.frequency_penalty * counts
    if sequence.generated < params.min_tokens:
        logits[list(params.stop_ids)] = -_HUGE


def _uniform(sequence: Sequence) -> float:
    """In (0, 1], and exact in float32."""
    digest = hashlib.blake2b(struct.pack("<QQ", sequence.params.seed, sequence.generated), digest_size=3).digest()
    return (int.from_bytes(digest) + 1) / 2**24


def _draw(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    params = [sequence.params for sequence in sequences]
    settings = [(s.params.temperature, s.params.min_p, _uniform(s)) for s in sequences]
    temperature, floor, uniform = torch.tensor(settings, device=logits.device).T[..., None]
    # Relative to the likeliest token, whose weight is 1; so min_p is a floor as it stands.
    weights = (logits - logits.amax(1, keepdim=True)).div_(temperature).exp_()
    if any(p.top_k or p.top_p < 1 for p in params):
        floor = torch.maximum(floor, _least_kept(weights, params, _CANDIDATES))
    cumulative = weights.masked_fill_(weights < floor, 0).cumsum_(1)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]


def _least_kept(weights: Tensor, params: list[SamplingParams], candidates: int) -> Tensor:
    """The smallest weight that top_k and top_p keep in each row, [rows, 1]."""
    vocabulary = weights.shape[1]
    limits = [p.top_k if p.top_k < vocabulary else 0 for p in params]
    candidates = min(max(candidates, *limits), vocabulary)
    top_k = torch.tensor(limits, device=weights.device)[:, None]
    top_p = torch.tensor([p.top_p for p in params], device=weights.device)[:, None]

    best = weights.topk(candidates).values
    mass = best.cumsum(1)
    last = torch.where(top_k > 0, top_k, candidates) - 1
    wanted = top_p * torch.where(top_k > 0, mass.gather(1, last), weights.sum(1, keepdim=True))
    enough = torch.searchsorted(mass, wanted)
    least = best.gather(1, torch.where(top_p < 1, enough.minimum(last), last)) * ((top_k > 0) | (top_p < 1))

    short = ((enough == candidates) & (top_p < 1)).nonzero()[:, 0].tolist()
    if short and candidates < vocabulary:
        least[short] = _least_kept(weights[short], [params[row] for row in short], 16 * candidates)
    return least
