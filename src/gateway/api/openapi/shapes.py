"""What the routes read or write with no struct of that name. A test holds real replies to these."""

from typing import Any, Literal, NotRequired, TypedDict

from gateway.wire import chat, completions, openai
from gateway.wire.huggingface import TokenBody
from gateway.wire.huggingface_request import Request as HandlerRequest

Schema = dict[str, Any]


class ChatCompletion(openai.Reply[chat.Choice]):
    pass


class ChatCompletionChunk(openai.Reply[chat.ChunkChoice]):
    pass


class Completion(openai.Reply[completions.Choice]):
    pass


class NamedSchema(TypedDict, total=False):
    name: str
    schema: Schema
    strict: bool


class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NotRequired[NamedSchema]
    value: NotRequired[Schema | str]


class StructuredOutputs(TypedDict, total=False):
    json: Schema | str
    json_object: bool
    regex: str
    choice: list[str]


class Formats(TypedDict, total=False):
    """A request may have one of these."""

    response_format: ResponseFormat
    structured_outputs: StructuredOutputs
    guided_json: Schema | str
    guided_regex: str
    guided_choice: list[str]


class HandlerTables(TypedDict, total=False):
    """The parameters may be at the top, or in one of these."""

    parameters: HandlerRequest
    generation_params: HandlerRequest
    grammar: ResponseFormat


class PromptToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Details(TypedDict):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    seed: int | None
    input_length: NotRequired[int]
    prefill: NotRequired[list[PromptToken]]
    tokens: NotRequired[list[TokenBody]]
    top_tokens: NotRequired[list[list[TokenBody]]]


class HandlerReply(TypedDict, total=False):
    """The manifest's `reply` chooses among the fields."""

    generated_text: str
    response: str
    role: Literal["assistant"]
    content: str
    question: str
    full_response: str
    answer: float | None
    formatted_answer: str
    details: Details


class HandlerEvent(TypedDict):
    generated_text: str | None
    index: NotRequired[int]
    token: NotRequired[TokenBody]
    top_tokens: NotRequired[list[TokenBody]]
    details: NotRequired[Details | None]
