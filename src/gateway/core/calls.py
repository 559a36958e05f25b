"""What a dialect asks of the service, and what it gets back: all in text."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from gateway.core.generation import FinishReason

Message = dict[str, Any]  # as a chat template reads it: role, content, and whatever else the caller gave
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=256)]  # each is sought after every token


class Options(Struct, kw_only=True):
    """The settings that a request, a manifest and a generation_config.json can each give. None: not given."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    do_sample: bool | None = None  # false: greedy, at any temperature
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=128)] | None = None  # a step's cost grows with it
    seed: int | None = None
    stop: Stops | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name in Options.__struct_fields__ if (value := getattr(self, name)) is not None}

    def over(self, defaults: "Options") -> "Options":
        """To give a temperature is to ask for it, so that sets aside the `do_sample` of the defaults."""
        aside = {} if self.temperature is None else {"do_sample": None}
        return Options(**defaults.given() | aside | self.given())


class Conversation(Struct, frozen=True):
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, Any] = {}  # for the template
    input: str = ""  # of an Alpaca pair; it goes with the last message


Prompt = Conversation | str | list[int]


class Call(Struct, frozen=True, kw_only=True):
    """Asks for `n` choices for each prompt."""

    model: str | None
    prompts: list[Prompt]
    options: Options
    n: int = 1
    defaults: Options = field(default_factory=Options)  # the dialect's, which yield to the model's
    truncate: int | None = None  # a prompt keeps this many tokens: its BOS and its last ones
    logit_bias: dict[int, float] = {}
    stop_ids: list[int] = []
    ignore_eos: bool = False
    show_special_tokens: bool = False
    logprobs: int | None = None
    echo: bool = False
    score_prompt: bool = False  # needs `echo` and `logprobs`
    spellings: dict[str, str] = {}  # for errors: OpenAI's name of a field, and the dialect's


class Token(Struct, frozen=True):
    id: int
    data: bytes
    logprob: float | None  # None for a prompt's first
    special: bool


class ScoredToken(Struct, frozen=True):
    token: Token
    top: list[Token]
    offset: int  # in characters, into the echo and the choice's text
    ends_turn: bool = False


class Echo(Struct, frozen=True):
    """A choice's prompt."""

    text: str
    scored: list[ScoredToken]


class Delta(Struct):
    """The next piece of one choice."""

    choice: int
    text: str = ""
    scored: list[ScoredToken] = []
    finish: FinishReason | None = None
    echo: Echo | None = None  # on the first piece

    @classmethod
    def joined(cls, pieces: list["Delta"]) -> "Delta":
        text, scored = "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.scored]
        return cls(pieces[0].choice, text, scored, pieces[-1].finish, pieces[0].echo)


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
