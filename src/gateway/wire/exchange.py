"""What the API needs of a dialect."""

from typing import Protocol

import msgspec

from gateway.core.calls import Call, Delta, Usage
from gateway.core.errors import RequestError


class Exchange(Protocol):
    """One request, and the shape of its reply: `whole`, or `opening`, `pieces`, then `closing` or `failure`."""

    call: Call
    streams: bool

    def whole(self, choices: list[Delta], usage: Usage) -> object: ...

    def opening(self) -> bytes: ...

    def pieces(self, deltas: list[Delta]) -> bytes: ...

    def closing(self, usage: Usage) -> bytes: ...

    def failure(self, error: RequestError) -> bytes: ...


def event(body: object) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"


def named_event(body: msgspec.Struct) -> bytes:
    """Its name is its tag."""
    return f"event: {body.__struct_config__.tag}\n".encode() + event(body)
