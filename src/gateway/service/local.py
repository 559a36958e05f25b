"""Starts engines as child processes, and starts them again as they were."""

import asyncio
import contextlib
import logging
import time

from gateway.config.settings import Settings
from gateway.core.errors import NoMemory
from gateway.core.specs import BaseSpec
from gateway.service.engine_process import EngineProcess
from gateway.service.engines import Running, ShowProgress
from gateway.service.memory import grants, largest_adapter
from gateway.service.original import Original
from gateway.service.plan import Plan
from gateway.service.residency import Residency
from gateway.service.supervisor import Supervisor

log = logging.getLogger(__name__)


class LocalLauncher:
    def __init__(self, settings: Settings, show_progress: ShowProgress) -> None:
        self._settings, self._show_progress = settings, show_progress
        self._residency = Residency(settings)
        self._spare: EngineProcess | None = None

    @property
    def count(self) -> int:
        return len(self._residency.tenants) + self._residency.ending

    async def open(self) -> None:
        pass

    async def expect_one(self) -> None:
        """The first process can import torch before it is known what for."""
        self._spare = await self._residency.spawn("a new engine")

    async def start(self, plans: list[Plan]) -> Running:
        while True:
            try:
                return await self._start(plans)
            except NoMemory:
                if not await self._residency.free_memory():
                    raise

    def check(self, plans: list[Plan]) -> None:
        if scaled := [plan.name for plan in plans if plan.manifest.scale]:
            log.info("%s: without --ray, [scale] has no effect", ", ".join(scaled))

    def follow(self, plans: list[Plan]) -> None:
        pass

    async def watch(self) -> None:
        pass

    async def close(self) -> None:
        engines = [tenant for tenant in self._residency.tenants if isinstance(tenant, Supervisor)]
        await asyncio.gather(*(engine.close() for engine in engines))
        await self._residency.close()

    async def _spawn(self, name: str) -> EngineProcess:
        process, self._spare = self._spare or await self._residency.spawn(name), None
        assert process
        process.name = name
        return process

    async def _start(self, plans: list[Plan]) -> Running:
        examples = {plan.base: plan for plan in sorted(plans, key=lambda plan: not plan.embeds)}
        processes: dict[BaseSpec, EngineProcess] = {}
        with contextlib.ExitStack() as undo:
            for spec, plan in examples.items():
                processes[spec] = await self._spawn(plan.base_name)
                undo.callback(processes[spec].kill)
            start = time.monotonic()
            async with self._residency.loading:
                originals = await self._load(processes, plans)
            undo.pop_all()
        seconds = (time.monotonic() - start) / max(len(processes), 1)
        return {
            spec: original.served_by(Supervisor(processes[spec], original, self._residency, self._settings, seconds))
            for spec, original in originals.items()
        }

    async def _load(self, processes: dict[BaseSpec, EngineProcess], plans: list[Plan]) -> dict[BaseSpec, Original]:
        settings, embedders = self._settings, {plan.base for plan in plans if plan.embeds}
        originals, loaded = {}, {}
        for spec, process in processes.items():
            with self._show_progress(process.name) as on_progress:
                if spec in embedders:
                    originals[spec] = Original(spec, settings, await process.load_embedder(spec, settings.hardware))
                else:
                    loaded[spec] = await process.load(spec, settings.hardware, on_progress)
        largest = [largest_adapter(spec, plans, settings) for spec in loaded]
        beside = self._residency.alive - len(processes) if settings.max_loaded else 0
        given = grants(list(loaded.values()), largest, settings, beside)
        for (spec, state), grant in zip(loaded.items(), given, strict=True):
            originals[spec] = await Original.allocating(spec, settings, processes[spec], state, grant)
        return originals
