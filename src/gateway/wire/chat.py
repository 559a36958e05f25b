"""OpenAI's chat completions."""

from typing import Any

from msgspec import Struct

from gateway.core.calls import Conversation, Delta, Message, Token
from gateway.core.errors import RequestError, Unsupported
from gateway.core.generation import FinishReason
from gateway.wire import openai
from gateway.wire.decoding import convert, read_object

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class RequestMessage(Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class ChatRequest(openai.Request, kw_only=True):
    messages: list[RequestMessage]
    logprobs: bool = False
    top_logprobs: openai.Alternatives = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    echo: bool = False


class Alternative(Struct):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ReplyMessage(Struct):
    role: str
    content: str
    refusal: None = None


class Choice(Struct):
    index: int
    message: ReplyMessage
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


class ChunkChoice(Struct):
    index: int
    delta: dict[str, str | None]
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None


def read_messages(messages: list[RequestMessage]) -> list[Message]:
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: RequestMessage, param: str) -> Message:
    if message.role in ("tool", "function"):
        raise RequestError(f"The role `{message.role}` is not supported by this server, which has no `tools`.", param)
    if message.role not in _ROLES:
        raise RequestError(f"`{param}.role` must be one of {', '.join(_ROLES)}, not {message.role!r}.", f"{param}.role")
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise Unsupported(f"{param}.{name}")
    content = message.content
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{param}.content[{index}]") for index, part in enumerate(content))
    if content is None and message.role != "assistant":
        raise RequestError(f"`{param}.content` is required.", f"{param}.content")
    extras = {name: value for name in ("name", "reasoning_content") if (value := getattr(message, name))}
    return {"role": _ROLES[message.role], "content": content or message.refusal or "", **extras}


def _text(part: Part, param: str) -> str:
    if part.type not in ("text", "input_text", "output_text", "refusal"):
        raise RequestError(
            f"`{param}` is of type `{part.type}`, but this server takes text only: no image, audio or file.", param
        )
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise RequestError(f"`{param}.text` is required.", f"{param}.text")
    return text


def _spelled(token: Token) -> tuple[str, float | None, list[int]]:
    return openai.token_text(token), openai.clamped(token.logprob), list(token.data)


class ChatExchange(openai.Exchange):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: bytes) -> None:
        fields = read_object(body)
        openai.refuse_unsupported(fields)
        request = convert(fields, ChatRequest)
        if request.echo:
            raise Unsupported("echo", "It works on /v1/completions.")
        if request.top_logprobs and not request.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if request.continue_final_message and request.add_generation_prompt:
            raise RequestError("`continue_final_message` excludes `add_generation_prompt`.", "continue_final_message")
        conversation = Conversation(
            read_messages(request.messages),
            add_generation_prompt=request.add_generation_prompt is not False and not request.continue_final_message,
            continue_final_message=request.continue_final_message,
            variables=request.chat_template_kwargs,
        )
        super().__init__(
            request, request.call([conversation], logprobs=request.top_logprobs if request.logprobs else None)
        )

    def _choice(self, whole: Delta) -> Struct:
        return Choice(whole.choice, ReplyMessage("assistant", whole.text), self._logprobs(whole), whole.finish)

    def _openers(self) -> list[Struct]:
        return [
            ChunkChoice(index, {"role": "assistant", "content": "", "refusal": None}) for index in range(self.call.n)
        ]

    def _pieces(self, delta: Delta) -> list[Struct]:
        pieces: list[Struct] = []
        logprobs = self._logprobs(delta)
        if delta.text or (logprobs and logprobs.content):
            pieces.append(ChunkChoice(delta.choice, {"content": delta.text}, logprobs))
        if delta.finish:
            pieces.append(ChunkChoice(delta.choice, {}, finish_reason=delta.finish))
        return pieces

    def _logprobs(self, delta: Delta) -> Logprobs | None:
        if self.call.logprobs is None:
            return None
        said = (entry for entry in delta.scored if not entry.ends_turn)
        return Logprobs([TokenLogprob(*_spelled(e.token), [Alternative(*_spelled(t)) for t in e.top]) for e in said])
