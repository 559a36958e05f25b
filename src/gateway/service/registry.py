"""All served models by name, and the engines that they share."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from gateway.config.settings import Settings
from gateway.core.channel import Loaded
from gateway.core.errors import ModelNotFound, RequestError, StillLoading
from gateway.core.specs import BaseSpec
from gateway.service.engine_process import EngineProcess
from gateway.service.memory import cache_sizes, context_length
from gateway.service.model import ServedModel, load_text
from gateway.service.plan import make_plans

T = TypeVar("T")
ShowProgress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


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
        loaded: dict[BaseSpec, Loaded] = {}
        for base, engine in self._engines.items():
            adapters = {plan.adapter.digest: plan.adapter for plan in plans if plan.base == base and plan.adapter}
            with show_progress(engine.name) as on_progress:
                loaded[base] = await engine.load(base, list(adapters.values()), self._settings.hardware, on_progress)
        sizes = cache_sizes(list(loaded.values()), self._settings.memory_fraction)
        ready = {base: await self._engines[base].allocate(size) for base, size in zip(loaded, sizes, strict=True)}

        models = []
        for plan, text in zip(plans, texts, strict=True):
            engine, info, cache = self._engines[plan.base], loaded[plan.base].info, ready[plan.base]
            length = context_length(plan, info, cache.cache_tokens)
            models.append(ServedModel(plan, text, engine, info, length, cache.cache_tokens, cache.graphs))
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
