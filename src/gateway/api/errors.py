"""Every failure as its route's error body, with the headers that tell an SDK whether to retry."""

import logging
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from gateway.api.model_urls import model_url
from gateway.core.errors import RequestError, StillLoading
from gateway.wire import huggingface, openai

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 32 << 20


class InternalError(RequestError):
    status = 500
    code = "internal_error"


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("a request failed", exc_info=error)
    return InternalError("The server failed on this request. Its log has the details.")


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[Struct]:
    url = model_url(request)
    is_handler = request.scope["path"] == "/" and (url is not None or request.method == "POST")

    def respond(
        status: int, message: str, headers: dict[str, str] | None, param: str | None = None, code: str | None = None
    ) -> Response[Struct]:
        body = (
            huggingface.error_body(status, message) if is_handler else openai.error_body(status, message, param, code)
        )
        return Response(body, status_code=status, headers=headers)

    if isinstance(error, HTTPException) and error.status_code < 500:
        route = f"{request.method} {url.path if url else request.scope['path']}"
        message = {
            404: f"There is no route {route}. A client's base URL should end in /v1.",
            405: f"{route} is not allowed: that route takes another method.",
            413: f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB. Split it.",
        }.get(error.status_code, error.detail)
        return respond(error.status_code, message, error.headers)
    if isinstance(error, HTTPException) and "client disconnected" in error.detail:  # Litestar calls that a 500
        return respond(400, "The request was cut short.", None)
    known = as_request_error(error)
    headers = {"retry-after": "5"} if isinstance(known, StillLoading) else {"x-should-retry": "false"}
    if known.status == 401:
        headers["www-authenticate"] = "Bearer"
    return respond(known.status, str(known), headers, known.param, known.code)
