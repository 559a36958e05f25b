"""OpenAI's route for embeddings."""

import msgspec
from litestar import Router, post
from litestar.response.base import ASGIResponse

from gateway.api.model_urls import AnyRequest, model_name
from gateway.api.streaming import unless_disconnected
from gateway.service.embeddings import embed
from gateway.service.registry import Registry
from gateway.wire import embeddings as wire


@post("/embeddings", status_code=200)
async def embeddings(request: AnyRequest, registry: Registry) -> ASGIResponse:
    given = wire.read_request(await request.body())
    model = registry.catalog.find_embedder(name := model_name(request, registry, given.model))
    result = await unless_disconnected(request.receive, embed(model, given.call()))
    if result is None:
        return ASGIResponse(status_code=499)
    body = msgspec.json.encode(wire.reply(given, name or model.plan.name, result))
    return ASGIResponse(body=body, media_type="application/json")


router = Router("/v1", route_handlers=[embeddings])
