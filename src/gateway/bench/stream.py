"""A recorded stream to its times and token counts."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")

Recording = list[tuple[float, bytes]]  # what each read gave, and the seconds since the request began


class BenchError(Exception):
    """A server can't be measured. The message has the cause and the fix."""


@dataclass(frozen=True)
class Reply:
    first_token_s: float
    last_token_s: float
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int

    @property
    def per_token_s(self) -> float | None:
        """By the usage, for a chunk may hold several tokens. None if all came at once."""
        span = self.last_token_s - self.first_token_s
        return span / (self.new_tokens - 1) if span and self.new_tokens > 1 else None


def quoted(body: bytes) -> str:
    """A server's message, as one line that is safe on a terminal."""
    said: Any = body.decode(errors="replace")
    try:
        said = json.loads(said)
    except (ValueError, RecursionError):
        pass
    else:
        for key in ("error", "message"):
            said = said.get(key) or said if isinstance(said, dict) else said
    return repr(" ".join(str(said).split())[:400])


def _events(recording: Recording) -> Iterator[tuple[float, bytes]]:
    rest = b""
    for moment, data in [*recording, *((moment, b"\n") for moment, _ in recording[-1:])]:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data" and value.strip() not in (b"", b"[DONE]"):
                yield moment, value


def _has_token(choice: dict[str, Any]) -> bool:
    """The end counts too: a special token has no text."""
    delta = choice.get("delta") or {}
    return bool(choice.get("finish_reason") or any(delta.get(field) for field in _TOKEN_FIELDS))


def read_reply(recording: Recording) -> Reply:
    moments, usage, data = [], None, b""
    try:
        for moment, data in _events(recording):
            chunk = json.loads(data)
            if chunk.get("error"):
                raise BenchError(f"the server failed in the middle of a reply: {quoted(data)}")
            usage = chunk.get("usage") or usage
            if any(map(_has_token, chunk.get("choices") or ())):
                moments.append(moment)
        if not moments:
            whole = b"".join(part for _, part in recording)
            raise BenchError(f"the reply is not a stream of chat tokens: {quoted(whole)}. Check the URL.")
        if not usage:
            raise BenchError(
                "the stream ended with no usage, so its tokens can't be counted. "
                "The server must honour stream_options.include_usage."
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return Reply(moments[0], moments[-1], int(usage["prompt_tokens"]), int(cached), int(usage["completion_tokens"]))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise BenchError(f"the stream is not in OpenAI's format, at or before {quoted(data)}.") from None
