"""What a dialect asks of the service, and what it gets back: all in text."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.core.generation import FinishReason

Message = dict[str, Any]  # as a chat template reads it: role, content, and whatever else the caller gave
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=1024)]


class Options(Struct, kw_only=True):
    """The settings that a request, a manifest and a generation_config.json can each give. None: not given."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=256)] | None = None  # each is sought after every token

    def given(self) -> dict[str, Any]:
        return {name: value for name in Options.__struct_fields__ if (value := getattr(self, name)) is not None}

    def over(self, defaults: "Options") -> "Options":
        return Options(**defaults.given() | self.given())


class Conversation(Struct, frozen=True):
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = {}  # for the template


Prompt = Conversation | str | list[int]


class Call(Struct, frozen=True, kw_only=True):
    """Asks for `n` choices for each prompt."""

    model: str | None
    prompts: list[Prompt]
    options: Options
    n: int = 1
    default_max_tokens: int | None = None  # the dialect's; None: up to the end of the context
    logit_bias: dict[int, float] = {}
    stop_ids: list[int] = []
    ignore_eos: bool = False
    show_special_tokens: bool = False
    logprobs: int | None = None
    echo: bool = False


class Token(Struct, frozen=True):
    data: bytes
    logprob: float | None  # None for a prompt's first


class ScoredToken(Struct, frozen=True):
    token: Token
    top: list[Token]
    offset: int  # in characters, into the choice's text
    ends_turn: bool = False


class Delta(Struct):
    """The next piece of one choice."""

    choice: int
    text: str = ""
    scored: list[ScoredToken] = []
    finish: FinishReason | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
