"""The document, and a page of it that loads nothing else."""

import functools
from importlib.resources import files

import jinja2
from litestar import MediaType, Router, get

from gateway.api.openapi.document import as_text, document


@get("/openapi.json", media_type=MediaType.JSON)
async def openapi() -> bytes:
    return as_text().encode()


@get("/docs", media_type=MediaType.HTML)
async def docs() -> str:
    return _page()


@functools.cache
def _page() -> str:
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source).render(document())


router = Router("/", route_handlers=[openapi, docs])
