"""The messages between the front process and an engine's, each behind its length.

Start-up goes Load, Progress…, Loaded, then Allocate, Ready. Caches are sized only when every base is in memory.
From Loaded on, an Inspect gets an Inspected. From Ready on, a Step follows each step and each lot of commands.

In place of Load, a process may be sent a Score, which it answers once; or a LoadEmbedder, and then Embeds.
"""

import struct

import msgspec
from msgspec import Struct

from gateway.core.generation import Event, GenerationRequest, Vocabulary
from gateway.core.specs import AdapterInfo, AdapterSpec, BaseSpec, EmbedderInfo, Hardware, ModelInfo


class _Message(Struct, tag=True, array_like=True):
    pass


class Load(_Message):
    base: BaseSpec
    hardware: Hardware


class Allocate(_Message):
    cache_bytes: int
    adapter_bytes: int


class Inspect(_Message):
    adapters: list[AdapterSpec]


class Submit(_Message):
    requests: list[GenerationRequest]
    adapter: AdapterSpec | None = None  # where theirs is, should it not be in memory
    vocabulary: Vocabulary | None = None  # that of their grammar, unless the engine has it


class Cancel(_Message):
    requests: list[int]


class Ping(_Message):
    """Asks for a Step, as a sign of life."""


class Score(_Message):
    base: BaseSpec
    adapter: AdapterSpec | None
    ids: list[int]


class Scored(_Message):
    """The logprobs of transformers and PEFT."""

    adapted: list[float]
    bare: list[float]
    dtype: str


class LoadEmbedder(_Message):
    base: BaseSpec
    hardware: Hardware


class EmbedderLoaded(_Message):
    info: EmbedderInfo


class Embed(_Message):
    texts: list[str]
    max_tokens: int
    truncate: bool  # else, if one text is too long, none is embedded
    dimensions: int


class Embedded(_Message):
    tokens: list[int]  # of each text, before any cut
    vectors: bytes  # little-endian float32 [texts, dimensions]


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


class Inspected(_Message):
    adapters: list[AdapterInfo | str]  # or why it can't be served


class Failed(_Message):
    reason: str
    lacks_memory: bool = False


class Step(_Message):
    events: list[Event]
    waiting: int = 0  # sequences, after it
    running: int = 0
    cache_usage: float = 0


Command = Load | Allocate | Inspect | Submit | Cancel | Ping | Score | LoadEmbedder | Embed
Report = Progress | Log | Loaded | Ready | Inspected | Failed | Step | Scored | EmbedderLoaded | Embedded

LENGTH = struct.Struct("<I")
commands: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
reports: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)


def frame(message: Command | Report) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
