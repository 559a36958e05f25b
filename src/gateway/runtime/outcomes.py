"""Logits to outcomes, for every runner: sampled tokens, logprobs, and the error for a model that overflows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gateway.core.generation import Logprobs
from gateway.engine.runner import Outcome
from gateway.engine.sequence import Sequence
from gateway.runtime.sampler import sample

LOGIT_ROWS = 64  # rows of logits that exist at once: one can take a megabyte


def sample_into(rows: list[tuple[Sequence, Outcome]], logits: Tensor, dtype: torch.dtype) -> None:
    logits = logits.float()
    finite = [math.isfinite(top) for top in logits.amax(1).tolist()]
    if not all(finite):
        logits = logits.nan_to_num(0, 0, 0)
    tokens = sample(logits, [sequence for sequence, _ in rows])
    for row, (sequence, outcome) in enumerate(rows):
        if not finite[row]:
            outcome.error = _not_finite(dtype)
            continue
        outcome.token = tokens[row]
        if sequence.params.logprobs is not None:
            [outcome.logprobs] = _logprobs(logits[row : row + 1], [tokens[row]], sequence.params.logprobs)


def score_into(
    outcome: Outcome, sequence: Sequence, positions: range, logits_at: Callable[[range], Tensor], dtype: torch.dtype
) -> None:
    """Scores the prompt token after each of `positions`."""
    for start in range(0, len(positions), LOGIT_ROWS):
        part = positions[start : start + LOGIT_ROWS]
        targets = sequence.tokens[part.start + 1 : part.stop + 1]
        outcome.prompt_logprobs += _logprobs(logits_at(part).float(), targets, sequence.params.logprobs or 0)
    if any(math.isnan(entry.chosen) for entry in outcome.prompt_logprobs):
        outcome.error = _not_finite(dtype)


def _logprobs(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprobs]:
    logprobs = logits.log_softmax(1)
    chosen = logprobs[range(len(tokens)), tokens].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(alternatives, logits.shape[1])))
    return [Logprobs(chosen[row], list(zip(ids[row], values[row], strict=True))) for row in range(len(tokens))]


def _not_finite(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    fix = "Serve it with --dtype bfloat16 or float32." if dtype == torch.float16 else "Check its weights for NaN."
    return f"The model's logits are not finite in {name}. {fix}"
