"""How the free memory is divided among the engines' caches, and the context that follows."""

import logging

from gateway.core.channel import Loaded
from gateway.core.errors import LoadError
from gateway.core.specs import ModelInfo
from gateway.service.plan import Plan

log = logging.getLogger(__name__)

_CPU_FRACTION, _GPU_FRACTION = 0.5, 0.9  # a CPU's memory is shared with all else on the machine
_LEAST_CONTEXT = 256


def cache_sizes(engines: list[Loaded], fraction: float | None) -> list[int]:
    """In bytes, for engines in the order of their loading. Those on one device get equal caches."""
    sizes = []
    for engine in engines:
        sharing = [other for other in engines if other.info.device == engine.info.device]
        room = sharing[-1].free_bytes - sum(other.step_bytes for other in sharing)  # their steps may coincide
        share = fraction or (_CPU_FRACTION if engine.info.device == "cpu" else _GPU_FRACTION)
        sizes.append(max(0, int(room * share / len(sharing))))
    return sizes


def context_length(plan: Plan, info: ModelInfo, cache_tokens: int) -> int:
    wanted = plan.manifest.context_length
    if wanted and wanted > info.context_length:
        raise LoadError(
            f"{plan.name} has a context of {info.context_length} tokens, so context_length can't be {wanted}."
        )
    if cache_tokens < (needed := wanted or min(info.context_length, _LEAST_CONTEXT)):
        raise LoadError(
            f"not enough memory: the cache of {plan.name} holds {cache_tokens} tokens, and its context needs {needed}. "
            "Free some memory, raise --memory-fraction, lower context_length, or use --quantize nf4."
        )
    if not wanted and cache_tokens < info.context_length:
        log.warning(
            "%s: memory limits the context to %d of its %d tokens", plan.name, cache_tokens, info.context_length
        )
    return wanted or min(info.context_length, cache_tokens)
