"""The engines' processes. Models on one base share one, and it ends when nothing refers to it any more."""

import asyncio
import contextlib
import gc
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

from gateway.config.discovery import adapters_directory
from gateway.config.settings import Settings
from gateway.core.errors import LoadError
from gateway.core.specs import BaseSpec
from gateway.service.engine_process import EngineProcess
from gateway.service.memory import NoMemory, grants
from gateway.service.model import Base, Embedder
from gateway.service.plan import Plan

ShowProgress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
Running = dict[BaseSpec, Base | Embedder]


def no_progress(name: str) -> AbstractContextManager[Callable[[int, int], None]]:
    return nullcontext(lambda done, total: None)


class Engines:
    def __init__(self, settings: Settings, show_progress: ShowProgress) -> None:
        self._settings, self._show_progress = settings, show_progress
        self._running: weakref.WeakValueDictionary[BaseSpec, Base | Embedder] = weakref.WeakValueDictionary()
        self._processes: weakref.WeakSet[EngineProcess] = weakref.WeakSet()
        self._spares: list[EngineProcess] = []
        self._starting = asyncio.Lock()

    async def expect_one(self) -> None:
        """The first process can import torch before it is known what for."""
        self._spares.append(await self._spawn())

    async def of(self, plans: list[Plan]) -> Running:
        """Starts those that don't run yet."""
        specs = {plan.base for plan in plans}

        def running() -> Running:
            return {spec: base for spec in specs if (base := self._running.get(spec)) and not base.engine.stopped}

        if len(found := running()) == len(specs):
            return found
        async with self._starting:
            found = running()
            try:
                started = await self._start([plan for plan in plans if plan.base not in found])
            except LoadError as error:
                if "not enough memory" not in str(error) or not self._running:
                    raise
                raise NoMemory(f"{error} The engines that run keep theirs: remove their models, or restart.") from None
        for spec, base in started.items():
            self._running[spec] = base
            weakref.finalize(base, _kill_soon, asyncio.get_running_loop(), base.engine).atexit = False
        return found | started

    @property
    def count(self) -> int:
        return sum(process.is_alive for process in self._processes)

    def end_spare(self, needed: Collection[Base | Embedder]) -> None:
        """One that is idle and still there is held by a cycle of references, such as an exception's."""
        if any(base not in needed and base.engine.idle for base in self._running.values()):
            gc.collect()

    async def close(self) -> None:
        for process in list(self._processes):
            await process.close()

    async def _spawn(self) -> EngineProcess:
        self._processes.add(process := await EngineProcess.spawn("a new engine"))
        return process

    async def _start(self, plans: list[Plan]) -> Running:
        hardware, to_come = self._settings.hardware, 0 if adapters_directory(self._settings) else None
        examples = {plan.base: plan for plan in sorted(plans, key=lambda plan: not plan.embeds)}
        processes, loaded = {}, {}
        started: Running = {}
        with contextlib.ExitStack() as undo:
            for spec, plan in examples.items():
                processes[spec] = process = self._spares.pop() if self._spares else await self._spawn()
                process.name = plan.base_name
                undo.callback(process.kill)
            # One at a time, so that each sees the memory that the others have left.
            for spec, process in processes.items():
                with self._show_progress(process.name) as on_progress:
                    if examples[spec].embeds:
                        started[spec] = Embedder(process, await process.load_embedder(spec, hardware))
                    else:
                        loaded[spec] = await process.load(spec, hardware, on_progress)
            sizes = ([plan.adapter_bytes for plan in plans if plan.base == spec and plan.adapter] for spec in loaded)
            given = grants(list(loaded.values()), [max(own, default=to_come) for own in sizes], self._settings)
            for (spec, state), grant in zip(loaded.items(), given, strict=True):
                ready = await processes[spec].allocate(*grant)
                started[spec] = Base(processes[spec], state.info, ready.cache_tokens, ready.graphs)
            undo.pop_all()
        return started


def _kill_soon(loop: asyncio.AbstractEventLoop, process: EngineProcess) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(process.kill)
