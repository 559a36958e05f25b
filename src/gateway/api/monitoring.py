"""How the server is, and what it has done."""

import contextlib
import functools
import importlib.metadata
from typing import Literal

from litestar import Response, Router, get
from msgspec import Struct
from msgspec.structs import replace

from gateway.api.guards import PUBLIC, needs_every_model
from gateway.api.model_urls import AnyRequest
from gateway.api.visit import Visit
from gateway.core.errors import Forbidden, StillLoading
from gateway.service.model import AnyModel, EmbeddingModel
from gateway.store.usage import UsageQuery, UsageRow
from gateway.wire.decoding import convert

_STATES = ("serving", "loading", "restarting", "unloaded")  # a model is as well as its best replica


class Health(Struct):
    status: Literal["ok", "degraded"]


class Caller(Struct):
    name: str | None  # None: the server has no keys
    admin: bool
    models: list[str] | None


class ModelStatus(Struct, kw_only=True):
    name: str
    kind: Literal["chat", "embedding"]
    aliases: list[str]
    base: str | None  # an adapter's
    backend: str
    weights: str
    device: str
    context_length: int
    contents: list[str]  # an adapter's, in words
    state: str


class Status(Struct):
    version: str
    caller: Caller
    models: list[ModelStatus]
    errors: dict[str, str]  # by name: why its latest files are not served


class UsageList(Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[UsageRow]


@get("/health", opt=PUBLIC)
async def health(visit: Visit) -> Health:
    return Health("ok" if visit.services.registry.check_health() else "degraded")


@get("/metrics", guards=[needs_every_model])
async def metrics(visit: Visit) -> Response[bytes]:
    models = []
    with contextlib.suppress(StillLoading):
        models = visit.catalog.models
    return Response(await visit.services.metrics.as_text(models), media_type="text/plain; version=0.0.4")


@get("/status")
async def status(visit: Visit) -> Status:
    key, catalog = visit.key, visit.catalog
    caller = Caller(key.name or None, key.admin, key.models)
    return Status(_version(), caller, list(map(_described, catalog.models)), dict(catalog.errors))


@get("/v1/usage")
async def usage(request: AnyRequest, visit: Visit) -> UsageList:
    query = convert({name: value for name, value in request.query_params.items() if value}, UsageQuery)
    if not visit.key.admin:
        if query.key not in (None, visit.key.name):
            raise Forbidden("Another key's usage needs an admin key.", "key")
        query = replace(query, key=visit.key.name)
    return UsageList(data=await visit.services.state.ledger.rows(query))


@functools.cache
def _version() -> str:
    return importlib.metadata.version("finetune-gateway")


def _described(model: AnyModel) -> ModelStatus:
    plan, contents = model.plan, []
    if isinstance(model, EmbeddingModel):
        backend, weights = "sentence-transformers", model.base.info.dtype
    else:
        info, contents = model.base.info, model.adapter.contents if model.adapter else []
        backend, weights = model.backend, info.quantization or info.dtype
    states = (each.state for each in model.base.engine.statuses())
    return ModelStatus(
        name=plan.name,
        kind="embedding" if plan.embeds else "chat",
        aliases=plan.manifest.aliases,
        base=plan.base_name if plan.adapter else None,
        backend=backend,
        weights=weights,
        device=model.base.info.device,
        context_length=model.context_length,
        contents=contents,
        state=min(states, key=_STATES.index, default="unloaded"),
    )


router = Router("/", route_handlers=[health, metrics, status, usage])
