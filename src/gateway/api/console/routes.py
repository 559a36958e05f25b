"""The console's page and files."""

from litestar import MediaType, get

from gateway.api.guards import PUBLIC
from gateway.api.model_urls import not_under_a_model


@get("/", media_type=MediaType.HTML, opt=PUBLIC, guards=[not_under_a_model])
async def page() -> str:
    return "<title>gateway</title>"


# Not a router: it would bring a second handler for OPTIONS /, which Litestar refuses.
handlers = [page]
