"""What pydantic and zod write and llguidance refuses, respelled. No value fits the result that didn't fit before."""

import json
from typing import Any

_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_IDLE: dict[str, tuple[Any, ...]] = {  # with these values, a keyword rules nothing out
    "format": ("path", "binary", "password"),
    "propertyNames": ({"type": "string"}, {}),
    "uniqueItems": (False,),
    "properties": (None,),
    "required": (None,),
}
_UUIDS = {
    f"uuid{version}": f"^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
    for version in "1345678"
}


def respelled(schema: dict[str, Any]) -> dict[str, Any]:
    """Every subschema keeps its place, for a `$ref` may point at it."""
    root: dict[str, Any] = json.loads(json.dumps(schema))
    pending: list[Any] = [root]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            _respell(node)
            pending += [node[key] for key in _NESTED if key in node]
            pending += [list(node[key].values()) for key in _NAMED if isinstance(node.get(key), dict)]
    return root


def mixes_keys(schema: dict[str, Any]) -> bool:
    """Whether some object may have both keys that it names and others. A `$ref` may point anywhere, so all count."""
    nodes: list[dict[str, Any]] = []
    json.loads(json.dumps(schema), object_hook=nodes.append)
    naming = (node for node in nodes if "properties" in node or "patternProperties" in node)
    return any(node.get("additionalProperties") is not False for node in naming)


def _respell(node: dict[str, Any]) -> None:
    for key, idle in _IDLE.items():
        if key in node and node[key] in idle:
            del node[key]
    match node:
        case {"format": str(name)} if name in _UUIDS and "pattern" not in node:
            node["pattern"] = _UUIDS[node.pop("format")]
        # A tag with a default isn't listed as required, and without it the branches overlap.
        case {"oneOf": list(branches), "discriminator": {"propertyName": str(tag)}}:
            for branch in branches:
                if isinstance(branch, dict) and isinstance(required := branch.get("required") or [], list):
                    branch["required"] = required if tag in required else [*required, tag]
