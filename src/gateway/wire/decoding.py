"""A request's body to a struct, as leniently as real clients need, and with errors that name the field."""

import re
from typing import Any, TypeVar

import msgspec

from gateway.core.errors import RequestError

T = TypeVar("T")


def read_object(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        halved = " A string may hold half of a surrogate pair." if re.search(rb"(?i)\\ud[89a-f]", body) else ""
        raise RequestError(f"The request's body is not valid JSON: {error}.{halved}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object.")
    return tidied(fields)


def tidied(fields: dict[str, Any]) -> dict[str, Any]:
    """A null or an empty list counts as absent, and a whole number as an integer."""
    return {name: _whole(value) for name, value in fields.items() if value is not None and value != []}


def _whole(value: Any, depth: int = 2) -> Any:
    if isinstance(value, list) and depth:
        return [_whole(item, depth - 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else value


def convert(fields: dict[str, Any], struct: type[T]) -> T:
    try:
        return msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at ")
    param = ".".join(re.findall(r"`\$\.([^`]+)`", place) + re.findall(r"required field `(\w+)`", problem))
    if "required field" in problem:
        raise RequestError(f"`{param}` is required, and must not be empty.", param)
    problem = problem.replace(" | null", "")
    raise RequestError(f"`{param}` is invalid: {problem[0].lower()}{problem[1:]}.", param)


def texts_or_ids(value: str | list[Any], param: str) -> list[str | list[int]]:
    """A field that has one text or several, each as a string or as token ids."""
    entries = [value] if isinstance(value, str) or _is_ids(value) else value
    if not all(isinstance(entry, str) or _is_ids(entry) for entry in entries):
        raise RequestError(f"`{param}` must be a string, strings, token ids or lists of token ids.", param)
    return entries


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)
