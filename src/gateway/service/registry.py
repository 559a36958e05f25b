"""All served models by name."""

import asyncio
import dataclasses
import time
from collections.abc import Container
from typing import TypeVar

from gateway.config.discovery import Named, discover
from gateway.config.settings import Settings
from gateway.core.calls import Call, Options
from gateway.core.embeddings import EmbeddingCall
from gateway.core.errors import AdapterChanged, LoadError, ModelNotFound, RequestError, StillLoading
from gateway.core.specs import AdapterSpec
from gateway.service.adapter_store import AdapterStore
from gateway.service.admission import admit
from gateway.service.background import in_background
from gateway.service.embeddings import embed
from gateway.service.engines import Engines, ShowProgress, no_progress
from gateway.service.loading import ModelLoader
from gateway.service.model import AnyModel, EmbeddingModel, ServedModel
from gateway.service.plan import Plan, check_names

_TRIED_AT_START = 8  # adapters. Of the others, only the configs and the tensors' shapes are checked.
_WAIT_FOR_FILES = 60  # seconds

M = TypeVar("M", ServedModel, EmbeddingModel)


class WrongKind(RequestError):
    def __init__(self, name: str, embeds: bool, fitting: list[str]) -> None:
        problem = "is an embedding model: it answers only at /v1/embeddings" if embeds else "gives no embeddings"
        fix = (
            f"Use {', '.join(fitting[:10])}."
            if fitting
            else f"This server has no {'chat' if embeds else 'embedding'} model."
        )
        super().__init__(f"The model {name!r} {problem}. {fix}", "model")


class Registry:
    def __init__(self, settings: Settings, show_progress: ShowProgress = no_progress) -> None:
        self.settings = settings
        self.errors: dict[str, str] = {}  # by name: why its latest files are not served
        self.engines, self._store = Engines(settings, show_progress), AdapterStore()
        self._loader = ModelLoader(settings, self.engines)
        self._named: dict[str, AnyModel] = {}
        self._by_name: dict[str, AnyModel] | None = None

    async def start(self) -> None:
        """Returns when every model can answer, or raises LoadError. Call `close` in both cases."""
        if named := await in_background(lambda: discover(self.settings)):
            await self.engines.expect_one()
        models = await self._loader.load(named)
        await asyncio.gather(*map(self.try_out, [model for model in models if model.plan.adapter][:_TRIED_AT_START]))
        self._named = {model.plan.name: model for model in models}
        self._publish()

    async def keep_ahead(self) -> None:
        await self._store.keep_ahead(spec for name in list(self._named) if (spec := self._adapter_of(name)))

    async def put(self, named: Named, outgoing: Container[str] = ()) -> AnyModel:
        """Adds or replaces a model, once it has answered. On a LoadError, all stays as it was.

        It may take an alias from the `outgoing` models, which are about to be replaced or removed.
        """

        def others() -> list[Plan]:
            return [model.plan for name, model in self._named.items() if name != named.name and name not in outgoing]

        [model] = await self._loader.load([named], others())
        try:
            await self.try_out(model)
            check_names([named, *(Named(plan.name, plan.manifest) for plan in others())])  # as they are by now
            model, self._named[named.name] = self._named.pop(named.name, model), model
        finally:
            self._forget(model)
        self._publish()
        return self._named[named.name]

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
            raise LoadError(f"{model.plan.name} can't answer. {reason}") from None

    async def hold(self, model: ServedModel) -> ServedModel:
        """The model with its adapter's files secured. If those are being replaced, its next version."""
        name, deadline = model.plan.name, time.monotonic() + _WAIT_FOR_FILES
        while True:
            try:
                return await self._held(model)
            except LoadError as error:
                while self.find(name) is model:
                    if name in self.errors or time.monotonic() > deadline:
                        raise AdapterChanged(name, self.errors.get(name, str(error))) from None
                    await asyncio.sleep(0.05)
                model = self.find(name)

    def check_health(self) -> None:
        for model in self.by_name.values():
            model.base.engine.check_running()

    @property
    def by_name(self) -> dict[str, AnyModel]:
        """Aliases and bare bases too."""
        if self._by_name is None:
            raise StillLoading
        return self._by_name

    @property
    def models(self) -> list[AnyModel]:
        return [model for name, model in self.by_name.items() if name == model.plan.name]

    def find_any(self, name: str) -> AnyModel:
        if name not in self.by_name:
            raise ModelNotFound(name, self.by_name, self.errors.get(name))
        return self.by_name[name]

    def find(self, name: str | None) -> ServedModel:
        """Without a name: the model with `default = true`, or the only one of its kind that the user named."""
        return self._find(name, ServedModel)

    def find_embedder(self, name: str | None) -> EmbeddingModel:
        return self._find(name, EmbeddingModel)

    def _find(self, name: str | None, kind: type[M]) -> M:
        if name and isinstance(model := self.find_any(name), kind):
            return model
        fitting = [model for model in self.models if isinstance(model, kind)]
        names = [model.plan.name for model in fitting]
        if name:
            raise WrongKind(name, kind is ServedModel, names)
        named = [model for model in fitting if not model.plan.implied] or fitting
        candidates = [model for model in named if model.plan.manifest.default] or named
        if len(candidates) != 1:
            raise RequestError(f"`model` is required. Available models: {', '.join(names) or 'none'}.", "model")
        return candidates[0]

    async def _held(self, model: ServedModel) -> ServedModel:
        spec = model.plan.adapter
        return dataclasses.replace(model, copy=await self._store.keep(spec)) if spec else model

    def _adapter_of(self, name: str) -> AdapterSpec | None:
        return self._named[name].plan.adapter if name in self._named else None

    def _forget(self, model: AnyModel) -> None:
        if (spec := model.plan.adapter) and all(other.plan.adapter != spec for other in self._named.values()):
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
        self._by_name = by_name
