"""The ASGI application."""

import secrets
from typing import Any

from litestar import Litestar, Router, get
from litestar.connection import ASGIConnection
from litestar.di import Provide
from litestar.handlers import BaseRouteHandler
from litestar.types import Guard, Message, Scope

from gateway.api import adapters, anthropic, embeddings, huggingface, openai, responses, tokenizing
from gateway.api.errors import MAX_BODY_BYTES, error_response
from gateway.api.model_urls import with_model_urls
from gateway.api.openapi import routes as documentation
from gateway.core.errors import Unauthorized
from gateway.service.live import LiveModels
from gateway.service.registry import Registry
from gateway.store.responses import ResponseStore

# These answer under /models/{name} too.
_PER_MODEL = [module.router for module in (openai, responses, anthropic, embeddings, tokenizing, huggingface)]


def create_app(registry: Registry, live: LiveModels, store: ResponseStore, api_key: str | None = None) -> Litestar:
    guarded = Router(
        "/",
        route_handlers=[*_PER_MODEL, adapters.router, documentation.router],
        guards=[_bearer_guard(api_key)] if api_key else [],
    )
    app = Litestar(
        route_handlers=[health, guarded],
        dependencies={
            "registry": Provide(lambda: registry, sync_to_thread=False),
            "live": Provide(lambda: live, sync_to_thread=False),
            "store": Provide(lambda: store, sync_to_thread=False),
        },
        exception_handlers={Exception: error_response},
        before_send=[_add_request_id],
        request_max_body_size=MAX_BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )
    # Litestar's own middleware runs only after the route is chosen.
    app.asgi_handler = with_model_urls(app.asgi_handler, _PER_MODEL, registry)
    return app


@get("/health")
async def health(registry: Registry) -> dict[str, str]:
    registry.check_health()
    return {"status": "ok"}


def _bearer_guard(api_key: str) -> Guard:
    async def guard(connection: ASGIConnection[Any, Any, Any, Any], handler: BaseRouteHandler) -> None:
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", connection.headers.get("x-api-key", "")  # Anthropic's way
        if not any(secrets.compare_digest(each.strip().encode("latin-1"), api_key.encode()) for each in given):
            raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    return guard


async def _add_request_id(message: Message, scope: Scope) -> None:
    if message["type"] == "http.response.start":
        request_id = b"req_" + secrets.token_hex(12).encode()  # under OpenAI's name, and Anthropic's
        message["headers"] = [*message["headers"], (b"x-request-id", request_id), (b"request-id", request_id)]
