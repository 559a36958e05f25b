"""Random JSON schemas, small enough that a random model gets to the end of most."""

_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": ["boolean", "null"]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 300},
    {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$"},
    {"type": "string", "format": "date"},
    {"enum": ["é😀", 'a"b\\', 3, None, [1], {"k": "</tool_call>"}]},
    {"const": "\n"},
    {"$ref": "#/$defs/chain"},
]
_CHAIN = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}


def random_schema(random):
    return _part(random, 3) | {"$defs": {"chain": _CHAIN}}


def _part(random, depth):
    match random.choice(["object", "object", "array", "tuple", "union", *["leaf"] * (3 - depth)]) if depth else "leaf":
        case "object":
            names = random.sample(["a", "name", "x y", 'q"', "ü"], random.randint(1, 3))
            return {
                "type": "object",
                "properties": {name: _part(random, depth - 1) for name in names},
                "required": names[: random.randint(0, 3)],
                "additionalProperties": False,
            }
        case "array":
            return {"type": "array", "items": _part(random, depth - 1), "minItems": random.randint(0, 2), "maxItems": 2}
        case "tuple":
            return {"type": "array", "prefixItems": [_part(random, depth - 1) for _ in range(2)], "items": False}
        case "union":
            return {"anyOf": [_part(random, depth - 1) for _ in range(2)]}
    return random.choice(_LEAVES)
