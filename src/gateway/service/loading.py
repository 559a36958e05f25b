"""From what the user named to models that can answer."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from gateway.config.discovery import Named
from gateway.config.settings import Settings
from gateway.core.errors import LoadError, RequestError
from gateway.core.specs import AdapterInfo
from gateway.service.background import in_background
from gateway.service.engine import as_load_error
from gateway.service.engines import Engines, Running
from gateway.service.memory import context_length
from gateway.service.model import AnyModel, Base, Embedder, EmbeddingModel, ServedModel
from gateway.service.plan import Plan, Planner
from gateway.service.text_setup import TextLoader, TextSetup


class ModelLoader:
    def __init__(self, settings: Settings, engines: Engines) -> None:
        self._engines, self._planner, self._texts = engines, Planner(settings), TextLoader()
        self._at_once = settings.max_loaded

    async def load(
        self,
        named: list[Named],
        served: Collection[Plan] = (),
        check: Callable[[list[AnyModel]], Awaitable[None]] | None = None,
    ) -> list[AnyModel]:
        """All of them, or a LoadError. `served` are the other models, which stay.

        `check` gets them in lots, each while its bases are in memory.
        """
        plans = await in_background(lambda: self._planner.plans(named, served))
        specs = list(dict.fromkeys(plan.base for plan in plans))
        size = self._at_once or len(specs) or 1
        models: dict[str, AnyModel] = {}
        for start in range(0, len(specs), size):
            lot = await self._load([plan for plan in plans if plan.base in specs[start : start + size]])
            if check:
                await check(lot)
            models |= {model.plan.name: model for model in lot}
        return [models[plan.name] for plan in plans]

    async def _load(self, plans: list[Plan]) -> list[AnyModel]:
        bare = {(plan.base, plan.base_name): self._planner.bare_base(plan) for plan in plans if plan.adapter}
        chatting = [plan for plan in plans if not plan.embeds]
        reading = asyncio.create_task(in_background(lambda: self._texts.load([*chatting, *bare.values()])))
        starting = asyncio.create_task(self._engines.of(plans))
        try:
            setups, running = await asyncio.gather(reading, starting)
        finally:
            reading.cancel()
            starting.cancel()

        texts = {plan.name: text for plan, text in zip(chatting, setups, strict=False)}
        bare_models = {
            key: _model(bare[key], text, running) for key, text in zip(bare, setups[len(texts) :], strict=True)
        }
        plans = [_with_tokens(plan, texts[plan.name]) if plan.adapter else plan for plan in plans]
        infos = await _inspect(plans, running)
        models: list[AnyModel] = []
        for plan in plans:
            if isinstance(base := running[plan.base], Embedder):
                longest = base.info.context_length
                models.append(EmbeddingModel(plan, base, context_length(plan, longest, longest)))
            else:
                own_bare = bare_models[plan.base, plan.base_name] if plan.adapter else None
                models.append(_model(plan, texts[plan.name], running, infos.get(plan.name), own_bare))
        return models


async def _inspect(plans: list[Plan], running: Running) -> dict[str, AdapterInfo]:
    infos = {}
    for spec, base in running.items():
        if adapters := {plan.name: plan.adapter for plan in plans if plan.adapter and plan.base == spec}:
            try:
                found = await base.engine.inspect(list(adapters.values()))
            except RequestError as error:
                raise as_load_error(f"can't load {next(iter(adapters))}: {error}", error) from None
            for name, info in zip(adapters, found, strict=True):
                if isinstance(info, str):
                    raise LoadError(f"can't load {name}: {info}")
                infos[name] = info
    return infos


def _with_tokens(plan: Plan, text: TextSetup) -> Plan:
    return dataclasses.replace(plan, adapter=plan.adapter and replace(plan.adapter, tokens=text.grown_to))


def _model(
    plan: Plan, text: TextSetup, running: Running, adapter: AdapterInfo | None = None, bare: ServedModel | None = None
) -> ServedModel:
    base = running[plan.base]
    assert isinstance(base, Base)
    longest = base.info.context_length - (adapter.virtual_tokens if adapter else 0)
    return ServedModel(plan, text, base, context_length(plan, longest, base.cache_tokens), adapter, bare)
