"""The route of a Hugging Face endpoint."""

from litestar import Router, post
from litestar.response.base import ASGIResponse

from gateway.api.answering import answer
from gateway.api.errors import errors_as
from gateway.api.model_urls import AnyRequest, find_model
from gateway.api.visit import Visit
from gateway.core.errors import RequestError
from gateway.service.catalog import WrongKind
from gateway.wire.decoding import read_object
from gateway.wire.huggingface import HandlerExchange, error_body


@post("/", status_code=200)
async def generate(request: AnyRequest, visit: Visit) -> ASGIResponse:
    fields = read_object(await request.body())
    # These formats have no `model`, so a handler's callers may have put anything there.
    named, whole = fields.get("model"), visit.services.registry.catalog  # another key's is refused, not replaced
    try:
        _, model = find_model(
            request, visit.catalog, named if isinstance(named, str) and named in whole.by_name else None
        )
    except RequestError as error:
        if error.status != 400 or isinstance(error, WrongKind):
            raise
        raise RequestError(
            "No model answers at the root. Post to /models/NAME, or set default = true in one manifest. "
            f"Available models: {', '.join(visit.catalog.by_name)}."
        ) from None
    return await answer(request, visit, model, HandlerExchange(fields, model.plan.manifest))


router = Router("/", route_handlers=[generate], opt=errors_as(lambda error: error_body(error.status, str(error))))
