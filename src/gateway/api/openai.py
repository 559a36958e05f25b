"""OpenAI's routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from litestar import Request, Router, get, post
from litestar.response.base import ASGIResponse

from gateway.api.errors import as_request_error
from gateway.api.streaming import EventStream, unless_disconnected
from gateway.service.admission import admit
from gateway.service.generation import Generation
from gateway.service.model import ServedModel
from gateway.service.registry import Registry
from gateway.wire.chat import ChatExchange
from gateway.wire.completions import CompletionExchange
from gateway.wire.openai import Exchange, ModelCard, ModelList

AnyRequest = Request[Any, Any, Any]


@post("/chat/completions", status_code=200)
async def chat_completions(request: AnyRequest, registry: Registry) -> ASGIResponse:
    return await _answer(request, registry, ChatExchange(await request.body()))


@post("/completions", status_code=200)
async def completions(request: AnyRequest, registry: Registry) -> ASGIResponse:
    return await _answer(request, registry, CompletionExchange(await request.body()))


@get("/models")
async def list_models(registry: Registry) -> ModelList:
    return ModelList(data=[_card(name, model) for name, model in registry.by_name.items()])


@get("/models/{name:path}")
async def retrieve_model(registry: Registry, name: str) -> ModelCard:
    name = name.removeprefix("/")
    return _card(name, registry.find(name))


def _card(name: str, model: ServedModel) -> ModelCard:
    parent = model.plan.base_name if model.plan.adapter else None
    return ModelCard(id=name, created=model.created, parent=parent, max_model_len=model.context_length)


async def _answer(request: AnyRequest, registry: Registry, exchange: Exchange) -> ASGIResponse:
    generation = await admit(registry.find(exchange.call.model), exchange.call)
    exchange.model = generation.model_name
    if exchange.streams:
        return EventStream(_events(exchange, generation))
    choices = await unless_disconnected(request.receive, generation.collect())
    if choices is None:
        return ASGIResponse(status_code=499)
    return ASGIResponse(
        body=msgspec.json.encode(exchange.whole(choices, generation.usage)), media_type="application/json"
    )


async def _events(exchange: Exchange, generation: Generation) -> AsyncGenerator[bytes]:
    if opening := exchange.opening():
        yield opening
    try:
        async with aclosing(generation.deltas()) as stream:
            async for deltas in stream:
                yield exchange.pieces(deltas)
    except Exception as error:
        yield exchange.failure(as_request_error(error))
    else:
        yield exchange.closing(generation.usage)


router = Router("/v1", route_handlers=[chat_completions, completions, list_models, retrieve_model])
