"""All served models by name, and the engines that they share."""

import asyncio
import concurrent.futures
import logging
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from gateway.config.settings import Settings
from gateway.core.errors import LoadError, ModelNotFound, RequestError, StillLoading
from gateway.core.specs import BaseSpec, ModelInfo
from gateway.service.engine_process import EngineProcess
from gateway.service.model import ServedModel, load_text
from gateway.service.plan import Plan, make_plans

log = logging.getLogger(__name__)

T = TypeVar("T")
ShowProgress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]

# A CPU's memory is shared with all else on the machine.
_MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.8}
_LEAST_CONTEXT = 256


def _no_progress(name: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._engines: dict[BaseSpec, EngineProcess] = {}
        self._models: dict[str, ServedModel] = {}

    async def start(self, show_progress: ShowProgress = _no_progress) -> None:
        """Returns when every model can answer, or raises LoadError. Call `close` in both cases."""
        plans = await _in_background(lambda: make_plans(self._settings))
        for plan in plans:
            if plan.base not in self._engines:
                self._engines[plan.base] = await EngineProcess.spawn(plan.base_name)
        texts = await _in_background(lambda: load_text(plans))  # while the engines import torch

        # One at a time, so that each sees the memory that the others have left.
        infos: dict[BaseSpec, ModelInfo] = {}
        for base, engine in self._engines.items():
            adapters = {plan.adapter.digest: plan.adapter for plan in plans if plan.base == base and plan.adapter}
            with show_progress(engine.name) as on_progress:
                infos[base] = await engine.load(base, list(adapters.values()), self._settings.hardware, on_progress)
        capacities = await self._allocate(infos)

        models = [
            ServedModel(plan, text, self._engines[plan.base], infos[plan.base], length, capacities[plan.base])
            for plan, text in zip(plans, texts, strict=True)
            for length in [_context_length(plan, infos[plan.base], capacities[plan.base])]
        ]
        self._models = {name: model for model in models for name in model.plan.names}

    async def close(self) -> None:
        for engine in self._engines.values():
            await engine.close()

    def check_health(self) -> None:
        for model in self.by_name.values():
            model.engine.check_running()

    @property
    def by_name(self) -> dict[str, ServedModel]:
        """Aliases too."""
        if not self._models:
            raise StillLoading
        return self._models

    @property
    def models(self) -> list[ServedModel]:
        return [model for name, model in self.by_name.items() if name == model.plan.name]

    def find(self, name: str | None) -> ServedModel:
        """Without a name: the model with `default = true`, or the only one that the user named."""
        if name:
            if name not in self.by_name:
                raise ModelNotFound(name, self.by_name)
            return self.by_name[name]
        named = [model for model in self.models if not model.plan.implied]
        candidates = [model for model in named if model.plan.manifest.default] or named
        if len(candidates) > 1:
            raise RequestError(f"`model` is required. Available models: {', '.join(self.by_name)}.", "model")
        return candidates[0]

    async def _allocate(self, infos: dict[BaseSpec, ModelInfo]) -> dict[BaseSpec, int]:
        """The engines on one device get equal caches."""
        capacities = {}
        for device in {info.device for info in infos.values()}:
            bases = [base for base, info in infos.items() if info.device == device]
            share = (self._settings.memory_fraction or _MEMORY_FRACTION[device.partition(":")[0]]) / len(bases)
            for earlier, base in enumerate(bases):
                # A GPU's cache takes its memory at once; a CPU's only as it is used.
                left = 1 if device == "cpu" else 1 - earlier * share
                capacities[base] = await self._engines[base].allocate(share / left)
        return capacities


def _context_length(plan: Plan, info: ModelInfo, cache_tokens: int) -> int:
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


async def _in_background(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but Ctrl-C doesn't have to wait for a download to end."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
