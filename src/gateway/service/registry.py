"""All served models by name."""

import asyncio
import dataclasses
import time
from collections.abc import Collection

from gateway.config.discovery import Named, discover
from gateway.config.settings import Settings
from gateway.core.calls import Call, Options
from gateway.core.embeddings import EmbeddingCall
from gateway.core.errors import AdapterChanged, EngineStopped, LoadError, RequestError, StillLoading
from gateway.core.specs import AdapterSpec
from gateway.service.adapter_store import AdapterStore
from gateway.service.admission import admit
from gateway.service.background import in_background
from gateway.service.catalog import Catalog
from gateway.service.embeddings import embed
from gateway.service.engine import as_load_error
from gateway.service.engines import Engines, Launcher, ShowProgress, no_progress
from gateway.service.loading import ModelLoader
from gateway.service.local import LocalLauncher
from gateway.service.model import AnyModel, EmbeddingModel, ServedModel
from gateway.service.plan import Plan, check_names, scales_of

_TRIED_AT_START = 8  # adapters. Of the others, only the configs and the tensors' shapes are checked.
_WAIT_FOR_FILES = 60  # seconds


def _launcher(settings: Settings, show_progress: ShowProgress) -> Launcher:
    if not settings.ray:
        return LocalLauncher(settings, show_progress)
    from gateway.service.cluster.launcher import RayLauncher

    return RayLauncher(settings, show_progress)


class Registry:
    def __init__(
        self, settings: Settings, show_progress: ShowProgress = no_progress, launcher: Launcher | None = None
    ) -> None:
        self.settings = settings
        self.errors: dict[str, str] = {}  # by name: why its latest files are not served
        self.engines, self._store = Engines(launcher or _launcher(settings, show_progress)), AdapterStore()
        self._loader = ModelLoader(settings, self.engines)
        self._named: dict[str, AnyModel] = {}
        self._lingering: dict[str, AnyModel] = {}  # by an alias that it has lost, and that another may be about to take
        self._catalog: Catalog | None = None

    async def start(self) -> None:
        """Returns when every model can answer, or raises LoadError. Call `close` in both cases."""
        named = await in_background(lambda: discover(self.settings))
        await self.engines.open(expects_one=bool(named))
        models = await self._loader.load(named, check=self._try_some)
        self._named = {model.plan.name: model for model in models}
        self._publish()

    async def keep_ahead(self) -> None:
        await self._store.keep_ahead(spec for name in list(self._named) if (spec := self._adapter_of(name)))

    async def put(self, named: Named, outgoing: Collection[str] = ()) -> AnyModel:
        """Adds or replaces a model, once it has answered. On a LoadError, all stays as it was.

        It may take an alias from the `outgoing` models, which are about to be replaced or removed. One that it
        gives up meanwhile answers as before, until one of them takes it or `settle` is called.
        """

        def others() -> list[Plan]:
            return [model.plan for name, model in self._named.items() if name != named.name and name not in outgoing]

        [model] = await self._loader.load([named], others())
        try:
            await self.try_out(model)
            check_names([named, *(Named(plan.name, plan.manifest) for plan in others())])  # as they are by now
            scales_of([model.plan, *others()])
            model, self._named[named.name] = self._named.pop(named.name, model), model
            if set(outgoing) - {named.name}:
                self._lingering |= {
                    alias: model for alias in model.plan.manifest.aliases if alias not in named.manifest.aliases
                }
        finally:
            self._forget(model)
        self._publish()
        return self._named[named.name]

    def settle(self) -> None:
        if self._lingering:
            gone, self._lingering = self._lingering, {}
            for model in gone.values():
                self._forget(model)
            self._publish()

    def drop(self, name: str) -> None:
        self.errors.pop(name, None)
        if model := self._named.pop(name, None):
            self._forget(model)
            self._publish()

    def end_spare_engines(self) -> None:
        self.engines.end_spare({model.base for model in self._named.values()})

    async def close(self) -> None:
        await self.engines.close()
        self._store.close()

    async def try_out(self, model: AnyModel) -> None:
        """Computes one token, which takes an adapter into memory; or one embedding."""
        held = await self._held(model) if isinstance(model, ServedModel) else model
        try:
            if isinstance(held, EmbeddingModel):
                await embed(held, EmbeddingCall(["a"], truncate=True))
            else:
                await (await admit(held, Call(model=None, prompts=[[0]], options=Options(max_tokens=1)))).collect()
        except RequestError as error:
            reason = str(error)
            if isinstance(held, ServedModel) and held.copy and held.plan.adapter:
                reason = reason.replace(held.copy.spec.path, held.plan.adapter.path)
            raise as_load_error(f"{model.plan.name} can't answer. {reason}", error) from None

    async def hold(self, model: ServedModel) -> ServedModel:
        """The model with its adapter's files secured. If those are being replaced, its next version."""
        name, deadline = model.plan.name, time.monotonic() + _WAIT_FOR_FILES
        while True:
            try:
                return await self._held(model)
            except LoadError as error:
                while (latest := self.catalog.only([name]).find(name)) is model:  # an error must name no other
                    if name in self.errors or time.monotonic() > deadline:
                        raise AdapterChanged(name, self.errors.get(name, str(error))) from None
                    await asyncio.sleep(0.05)
                model = latest

    def check_health(self) -> bool:
        """Whether no engine is restarting. Raises while the models load at start, and when every engine is down."""
        engines = {model.base.engine for model in self.catalog.models}
        waits = []
        for engine in engines:
            try:
                engine.check_running()
            except EngineStopped as refusal:
                waits.append(refusal.retry_after)
        if engines and len(waits) == len(engines):
            unhealthy = EngineStopped("No model can answer now. The server's log says why.")  # anyone may ask
            unhealthy.retry_after = min(filter(None, waits), default=None)
            raise unhealthy
        return not waits and all(status.state != "restarting" for engine in engines for status in engine.statuses())

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            raise StillLoading
        return self._catalog

    async def _try_some(self, models: list[AnyModel]) -> None:
        await asyncio.gather(*map(self.try_out, [model for model in models if model.plan.adapter][:_TRIED_AT_START]))

    async def _held(self, model: ServedModel) -> ServedModel:
        spec = model.plan.adapter
        return dataclasses.replace(model, copy=await self._store.keep(spec)) if spec else model

    def _adapter_of(self, name: str) -> AdapterSpec | None:
        return self._named[name].plan.adapter if name in self._named else None

    def _forget(self, model: AnyModel) -> None:
        served = (*self._named.values(), *self._lingering.values())
        if (spec := model.plan.adapter) and all(other.plan.adapter != spec for other in served):
            self._store.drop(spec)

    def _publish(self) -> None:
        by_name = {name: model for model in self._named.values() for name in model.plan.names} | self._named
        # Where adapters load one base in several ways, the bare base is the one nearest to the command line's.
        quantize = self.settings.quantize
        bare = [model.bare for model in self._named.values() if isinstance(model, ServedModel) and model.bare]
        for model in sorted(
            bare, key=lambda each: (each.plan.base.backend != "auto", each.plan.base.quantize != quantize)
        ):
            by_name.setdefault(model.plan.name, model)
        self._catalog = Catalog(
            by_name | {alias: model for alias, model in self._lingering.items() if alias not in by_name}, self.errors
        )
        self.engines.follow([model.plan for model in self._named.values()])
