"""Starts engines as child processes, and starts them again as they were."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from gateway.config.discovery import adapters_directory
from gateway.config.settings import Settings
from gateway.core.errors import LoadError, NoMemory
from gateway.core.files import model_stamp
from gateway.core.specs import BaseSpec, EmbedderInfo, ModelInfo
from gateway.service.background import in_background
from gateway.service.engine_process import EngineProcess
from gateway.service.engines import Running, ShowProgress
from gateway.service.memory import Grant, grant_again, grants
from gateway.service.model import Base, Embedder
from gateway.service.plan import Plan
from gateway.service.residency import Residency
from gateway.service.supervisor import Supervisor


@dataclass(frozen=True)
class Original:
    """What a base's first process loaded, and so what its models have promised. A `Recipe`."""

    spec: BaseSpec
    settings: Settings
    info: ModelInfo | EmbedderInfo
    grant: Grant = Grant(0, 0)  # noqa: RUF009
    cache_tokens: int = 0

    async def check(self) -> None:
        with contextlib.suppress(OSError):
            if await in_background(lambda: model_stamp(Path(self.spec.path))) == self.spec.stamp:
                return
        raise LoadError(
            "its files have changed since it was first loaded. The new ones are served once they have loaded; "
            "if they don't, see the log, or restart the server."
        )

    async def load(self, process: EngineProcess) -> None:
        hardware = self.settings.hardware
        if isinstance(self.info, EmbedderInfo):
            info = await process.load_embedder(self.spec, hardware)
            await self._confirm(replace(info, device=self.info.device))
            return
        loaded = await process.load(self.spec, hardware, lambda done, total: None)
        await self._confirm(replace(loaded.info, device=self.info.device, kernels=self.info.kernels))
        context = min(self.cache_tokens, self.info.context_length)  # the longest that a model on it can have
        ready = await process.allocate(*grant_again(loaded, self.grant, self.cache_tokens, context, self.settings))
        if ready.cache_tokens < context:
            raise NoMemory(f"not enough memory: its cache holds {ready.cache_tokens} of {context} tokens. Free some.")

    async def _confirm(self, info: ModelInfo | EmbedderInfo) -> None:
        await self.check()  # they may have changed while they were read
        if info != self.info:
            raise LoadError(f"it now loads as {info}, and was {self.info}. Restart the server.")


class LocalLauncher:
    def __init__(self, settings: Settings, show_progress: ShowProgress) -> None:
        self._settings, self._show_progress = settings, show_progress
        self._residency = Residency(settings)
        self._spare: EngineProcess | None = None

    @property
    def count(self) -> int:
        return len(self._residency.tenants) + self._residency.ending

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
                originals, graphs = await self._load(processes, plans)
            undo.pop_all()
        seconds = (time.monotonic() - start) / max(len(processes), 1)
        started: Running = {}
        for spec, original in originals.items():
            engine = Supervisor(processes[spec], original, self._residency, self._settings, seconds)
            if isinstance(original.info, EmbedderInfo):
                started[spec] = Embedder(engine, original.info)
            else:
                started[spec] = Base(engine, original.info, original.cache_tokens, graphs[spec])
        return started

    async def _load(
        self, processes: dict[BaseSpec, EngineProcess], plans: list[Plan]
    ) -> tuple[dict[BaseSpec, Original], dict[BaseSpec, bool]]:
        """Also whether each has CUDA graphs."""
        settings, embedders = self._settings, {plan.base for plan in plans if plan.embeds}
        originals, loaded, graphs = {}, {}, {}
        for spec, process in processes.items():
            with self._show_progress(process.name) as on_progress:
                if spec in embedders:
                    originals[spec] = Original(spec, settings, await process.load_embedder(spec, settings.hardware))
                else:
                    loaded[spec] = await process.load(spec, settings.hardware, on_progress)
        to_come = 0 if adapters_directory(settings) else None
        sizes = ([plan.adapter_bytes for plan in plans if plan.base == spec and plan.adapter] for spec in loaded)
        beside = self._residency.alive - len(processes) if settings.max_loaded else 0
        given = grants(list(loaded.values()), [max(own, default=to_come) for own in sizes], settings, beside)
        for (spec, state), grant in zip(loaded.items(), given, strict=True):
            ready = await processes[spec].allocate(*grant)
            originals[spec], graphs[spec] = (
                Original(spec, settings, state.info, grant, ready.cache_tokens),
                ready.graphs,
            )
        return originals, graphs
