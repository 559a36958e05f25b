"""The messages between the front process and an engine's, each behind its length.

Start-up goes Load, Progress…, Loaded, then Allocate, Ready. Caches are sized only when every base is in memory.
"""

import struct

import msgspec
from msgspec import Struct

from gateway.core.generation import Event, GenerationRequest
from gateway.core.specs import AdapterSpec, BaseSpec, Hardware, ModelInfo


class _Message(Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    base: BaseSpec
    adapters: list[AdapterSpec]
    hardware: Hardware


class Allocate(_Message):
    cache_bytes: int


class Submit(_Message):
    requests: list[GenerationRequest]


class Cancel(_Message):
    requests: list[int]


class Progress(_Message):
    done: int
    total: int


class Log(_Message):
    level: int
    text: str


class Loaded(_Message):
    info: ModelInfo
    free_bytes: int  # on its device, now
    step_bytes: int  # what a step takes while it runs


class Ready(_Message):
    cache_tokens: int
    graphs: bool


class Failed(_Message):
    reason: str


class Step(_Message):
    events: list[Event]


Command = Load | Allocate | Submit | Cancel
Report = Progress | Log | Loaded | Ready | Failed | Step

LENGTH = struct.Struct("<I")
commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
reports: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)


def frame(message: Command | Report) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
