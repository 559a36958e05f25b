"""`python -m gateway.api.openapi.document > openapi/openapi.json` brings the repository's copy up to date."""

import functools
import json
import re
from importlib.metadata import version
from typing import Any

import msgspec

from gateway.api.openapi.operations import OPERATIONS, Operation, Types

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"
_DESCRIPTION = (
    "An OpenAI-compatible server for your own fine-tunes. Every route that asks a model for something also answers "
    "under /models/{name}, for that model."
)


@functools.cache
def document() -> Json:
    types = list(dict.fromkeys(each for operation in OPERATIONS for each in operation.types))
    schemas, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    components["MessageItem"]["required"].remove("type")  # it is filled in before the struct is read
    by_type = dict(zip(types, schemas, strict=True))
    paths: Json = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _described(operation, by_type)
    return {
        "openapi": "3.1.0",
        "info": {"title": "gateway", "version": version("finetune-gateway"), "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _described(operation: Operation, schemas: dict[Any, Json]) -> Json:
    def content(media_type: str, types: Types, joined: str = "anyOf") -> Json:
        own = [schemas[each] for each in types]
        return {media_type: {"schema": own[0] if len(own) == 1 else {joined: own}}} if own else {}

    reply = content("text/plain" if operation.reply == (str,) else "application/json", operation.reply)
    in_path = re.findall(r"{(\w+)}", operation.path)
    parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in in_path]
    parameters += [{"name": name, "in": "query", "schema": schemas[kind]} for name, kind in operation.query.items()]
    described: Json = {"summary": operation.summary, "parameters": parameters}
    if operation.request:
        described["requestBody"] = {
            "required": True,
            "content": content("application/json", operation.request, "allOf"),
        }
    streams = " With `stream`, the data of each event." if operation.events else ""
    described["responses"] = {
        "200": {
            "description": f"The reply.{streams}",
            "content": reply | content("text/event-stream", operation.events),
        },
        "default": {"description": "An error.", "content": content("application/json", (operation.error,))},
    }
    return described


def as_text() -> str:
    return json.dumps(document(), indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    print(as_text(), end="")
