"""A conversation to the token ids that the model was trained on."""

import inspect
import re
import secrets
from collections.abc import Sequence
from importlib.resources import files
from itertools import takewhile
from typing import Any

import msgspec

from gateway.core import limits
from gateway.core.calls import Conversation, Message, Tool
from gateway.core.errors import LoadError, RequestError, one_line
from gateway.text.call_formats import END_THINK, THINK
from gateway.text.tokenizer import Tokenizer, TooManyTokens
from gateway.text.tool_prompt import ToolPrompt

_BUILT_IN_STOPS = {"alpaca": ["\n\n### Instruction:", "### Instruction:"], "plain": ["\nUser:"]}
_MARK = "Zq7Xv"  # text that no template has, to find in what it renders
_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "Hello"} for role in ("system", "user", "assistant"))
_MARKED_SYSTEM = _SYSTEM | {"content": _MARK}
_FENCE = secrets.token_hex(16)  # secret, so that no message can pass for ids
_IDS = re.compile(rf"{_FENCE}\[([\d ]*)\]")
# A template writes text. With token_ids(1, 518) it gives those very ids, and the text on each side is tokenized apart.
_IDS_MACRO = (
    "{% macro token_ids() %}{% for id in varargs if id is not integer or id < 0 %}"
    "{{ raise_exception('token_ids() takes whole numbers, as in token_ids(1, 518)') }}"
    "{% endfor %}" + _FENCE + "[{{ varargs | join(' ') }}]{% endmacro %}\n"
)


class ChatTemplate:
    """`origin` says where the template is from; without a `source`, it names a built-in one."""

    def __init__(self, tokenizer: Tokenizer, origin: str, source: str | None = None, system: str | None = None) -> None:
        self.origin = origin
        self._tokenizer, self._system = tokenizer, system
        self._source = files(__package__).joinpath(f"layouts/{origin}.jinja").read_text() if source is None else source
        self.source = self._source  # as it was written
        if "token_ids(" in self._source:
            self._source = _IDS_MACRO + self._source
        # A built-in layout can't spell the model's BOS or its end of turn.
        self._leading_ids = tokenizer.leading_ids if source is None else []
        self.stops = _BUILT_IN_STOPS[origin] if source is None else []
        arguments = inspect.signature(tokenizer.hf.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "messages", "conversations"}

        self.folds_system = _MARK not in self._probe([_MARKED_SYSTEM, _USER])
        later = [_SYSTEM, _MARKED_SYSTEM, _USER], [_SYSTEM, _USER, _ASSISTANT, _MARKED_SYSTEM, _USER]
        self._one_system = any(_MARK not in self._probe(messages) for messages in later)
        self._reads_input = any(_MARK in self._probe(turns, input=_MARK) for turns in ([_USER], [_SYSTEM, _USER]))
        self.tools = ToolPrompt(self._probe, tokenizer.markers)
        self.reasons = THINK in tokenizer.markers or END_THINK in self._source
        try:
            rendered = self.render(Conversation([{"role": "user", "content": _MARK}]))
        except RequestError as error:
            if self.folds_system:  # else it merely insists on a system message
                raise LoadError(f"the chat template ({origin}) can't be used: {error.__cause__ or error}") from None
        else:
            if _MARK not in rendered:
                raise LoadError(f"the chat template ({origin}) leaves out the user's message. Have it read `messages`.")
        self.end_of_turn = self._find_end_of_turn()

    def encode(
        self, conversation: Conversation, limit: int = 2**31, keep: int | None = None, tools: Sequence[Tool] = ()
    ) -> list[int]:
        """`limit` and `keep` are those of `Tokenizer.encode_prompt`."""
        ids = list(self._leading_ids)
        for index, part in enumerate(_IDS.split(self.render(conversation, tools))):
            if keep is None and len(ids) > limit:
                raise TooManyTokens(len(ids))
            ids += map(int, part.split()) if index % 2 else self._tokenizer.encode_prompt(part, False, limit, keep)
        return ids

    def render(self, conversation: Conversation, tools: Sequence[Tool] = ()) -> str:
        if reserved := self._reserved & conversation.variables.keys():
            raise RequestError(f"`chat_template_kwargs` can't set `{min(reserved)}`.", "chat_template_kwargs")
        messages, variables = conversation.messages, conversation.variables
        size, what = len(msgspec.json.encode(variables)) * len(messages), "bytes, counted once for each message"
        limits.check(size, limits.TEMPLATE_VARIABLE_BYTES, what, "chat_template_kwargs", "Put the text in a message.")
        if conversation.input and self._reads_input:
            variables = variables | {"input": conversation.input}
        elif conversation.input:
            *earlier, last = messages
            messages = [*earlier, last | {"content": f"{last['content']}\n\n{conversation.input}"}]
        if self._system is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system}, *messages]
        messages, of_tools = self.tools.prepare(messages, tools)
        if self.folds_system or (self.tools.drops_system and messages[-1]["role"] != "user"):
            messages = _fold_system(messages)
        elif self._one_system:
            opening = list(takewhile(lambda message: message["role"] == "system", messages))
            joined = [first | {"content": "\n\n".join(each["content"] for each in opening)} for first in opening[:1]]
            messages = joined + _fold_system(messages[len(opening) :])
        try:
            return self._apply(
                messages,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **variables | of_tools,
            )
        except Exception as error:
            raise RequestError(
                f"The model's chat template refuses these messages: {one_line(error)}", "messages"
            ) from error

    def _apply(self, messages: list[Message], **options: Any) -> str:
        text: str = self._tokenizer.hf.apply_chat_template(
            messages, chat_template=self._source, tokenize=False, **options
        )
        return text

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._apply(messages, **variables)
        except Exception:
            return ""

    def _find_end_of_turn(self) -> int | None:
        """The added token, if any, that the template puts after an assistant's text."""
        turn = [_USER, _ASSISTANT | {"content": _MARK}]
        after = (self._probe(turn) or self._probe([_SYSTEM, *turn])).partition(_MARK)[2].lstrip()
        added = self._tokenizer.added
        after = _IDS.sub(lambda ids: "".join(added.get(int(token), _MARK) for token in ids[1].split()), after)
        fitting = [token for token, text in added.items() if text and after.startswith(text)]
        return max(fitting, key=lambda token: len(added[token]), default=None)


def _fold_system(messages: list[Message]) -> list[Message]:
    """Puts each system text at the start of the next user turn."""
    folded: list[Message] = []
    pending: list[str] = []
    for message in messages:
        if message["role"] == "system":
            pending.append(message["content"])
        elif message["role"] == "user":
            folded.append(message | {"content": "\n\n".join([*filter(None, pending), message["content"]])})
            pending = []
        else:
            folded.append(message)
    if pending and folded and folded[-1]["role"] == "user":
        folded[-1]["content"] = "\n\n".join([folded[-1]["content"], *pending])
    elif pending:
        folded.append({"role": "user", "content": "\n\n".join(pending)})
    return folded
