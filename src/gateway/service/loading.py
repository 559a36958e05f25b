"""From what the user named to models that can answer, on the engines that run already or on new ones."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import gc
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from msgspec.structs import replace

from gateway.config.discovery import Named, adapters_directory
from gateway.config.settings import Settings
from gateway.core.errors import LoadError
from gateway.core.specs import AdapterInfo, BaseSpec
from gateway.service.engine_process import EngineProcess
from gateway.service.memory import context_length, grants
from gateway.service.model import Base, ServedModel
from gateway.service.plan import Plan, Planner
from gateway.service.text_setup import TextLoader, TextSetup

T = TypeVar("T")
U = TypeVar("U")
ShowProgress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]


def no_progress(name: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


class ModelLoader:
    def __init__(self, settings: Settings, show_progress: ShowProgress) -> None:
        self._settings, self._show_progress = settings, show_progress
        self._planner, self._texts = Planner(settings), TextLoader()
        self._bases: weakref.WeakValueDictionary[BaseSpec, Base] = weakref.WeakValueDictionary()
        self._engines: weakref.WeakSet[EngineProcess] = weakref.WeakSet()
        self._spares: list[EngineProcess] = []
        self._starting = asyncio.Lock()

    async def load(self, named: list[Named], served: Collection[Plan] = ()) -> list[ServedModel]:
        """All of them, or a LoadError. `served` are the other models, which stay."""
        if named and not self._engines:  # it imports torch meanwhile
            self._spares.append(await self._spawn())
        plans = await in_background(lambda: self._planner.plans(named, served))
        bare = {(plan.base, plan.base_name): self._planner.bare_base(plan) for plan in plans if plan.adapter}
        everything = [*bare.values(), *plans]
        texts, bases = await _together(in_background(lambda: self._texts.load(everything)), self._bases_for(plans))
        bare_models = {
            key: _model(plan, text, bases[plan.base]) for (key, plan), text in zip(bare.items(), texts, strict=False)
        }
        texts = texts[len(bare) :]
        plans = [_with_tokens(plan, text) for plan, text in zip(plans, texts, strict=True)]
        infos = await _inspect(plans, bases)
        models = []
        for plan, text in zip(plans, texts, strict=True):
            own_bare = bare_models[plan.base, plan.base_name] if plan.adapter else None
            models.append(_model(plan, text, bases[plan.base], infos.get(plan.name), own_bare))
        return models

    def end_spare_engines(self, needed: Collection[Base]) -> None:
        """One that is idle and still there is held by a cycle of references, such as an exception's."""
        if any(base not in needed and base.engine.idle for base in self._bases.values()):
            gc.collect()

    async def close(self) -> None:
        for engine in list(self._engines):
            await engine.close()

    async def _spawn(self) -> EngineProcess:
        self._engines.add(engine := await EngineProcess.spawn("a new engine"))
        return engine

    async def _bases_for(self, plans: list[Plan]) -> dict[BaseSpec, Base]:
        names = {plan.base: plan.base_name for plan in plans}

        def running() -> dict[BaseSpec, Base]:
            return {spec: base for spec in names if (base := self._bases.get(spec)) and not base.engine.stopped}

        if len(bases := running()) == len(names):
            return bases
        async with self._starting:
            bases = running()
            return bases | await self._start({spec: name for spec, name in names.items() if spec not in bases}, plans)

    async def _start(self, names: dict[BaseSpec, str], plans: list[Plan]) -> dict[BaseSpec, Base]:
        with contextlib.ExitStack() as undo:
            engines, loaded, bases = {}, [], {}
            for spec, name in names.items():
                engines[spec] = engine = self._spares.pop() if self._spares else await self._spawn()
                engine.name = name
                undo.callback(engine.kill)
            # One at a time, so that each sees the memory that the others have left.
            for spec, engine in engines.items():
                with self._show_progress(engine.name) as on_progress:
                    loaded.append(await engine.load(spec, self._settings.hardware, on_progress))
            to_come = 0 if adapters_directory(self._settings) else None
            largest = [
                max((p.adapter_bytes for p in plans if p.base == spec and p.adapter), default=to_come) for spec in names
            ]
            for (spec, engine), state, grant in zip(
                engines.items(), loaded, grants(loaded, largest, self._settings), strict=True
            ):
                ready = await engine.allocate(*grant)
                bases[spec] = Base(engine, state.info, ready.cache_tokens, ready.graphs)
            undo.pop_all()
        for spec, base in bases.items():
            self._bases[spec] = base
            weakref.finalize(base, _kill_soon, asyncio.get_running_loop(), base.engine).atexit = False
        return bases


async def _inspect(plans: list[Plan], bases: dict[BaseSpec, Base]) -> dict[str, AdapterInfo]:
    infos = {}
    for spec, base in bases.items():
        if adapters := {plan.name: plan.adapter for plan in plans if plan.adapter and plan.base == spec}:
            for name, info in zip(adapters, await base.engine.inspect(list(adapters.values())), strict=True):
                if isinstance(info, str):
                    raise LoadError(f"can't load {name}: {info}")
                infos[name] = info
    return infos


def _with_tokens(plan: Plan, text: TextSetup) -> Plan:
    return dataclasses.replace(plan, adapter=plan.adapter and replace(plan.adapter, tokens=text.grown_to))


def _model(
    plan: Plan, text: TextSetup, base: Base, adapter: AdapterInfo | None = None, bare: ServedModel | None = None
) -> ServedModel:
    longest = base.info.context_length - (adapter.virtual_tokens if adapter else 0)
    return ServedModel(plan, text, base, context_length(plan, longest, base.cache_tokens), adapter, bare)


def _kill_soon(loop: asyncio.AbstractEventLoop, engine: EngineProcess) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(engine.kill)


async def _together(first: Coroutine[Any, Any, T], second: Coroutine[Any, Any, U]) -> tuple[T, U]:
    """If one fails, the other is cancelled."""
    tasks = asyncio.create_task(first), asyncio.create_task(second)
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def in_background(work: Callable[[], T]) -> T:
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
