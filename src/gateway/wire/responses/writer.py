"""Deltas to a response's items, and to the events that tell of them. Streamed or not, a response is built here."""

import time
from itertools import dropwhile

from gateway.core.calls import Delta, ScoredToken, Usage
from gateway.core.errors import RequestError
from gateway.wire.exchange import named_event
from gateway.wire.openai import spelled
from gateway.wire.responses import events
from gateway.wire.responses.items import (
    FunctionCall,
    Logprob,
    OutputItem,
    OutputMessage,
    OutputText,
    ReasoningItem,
    ReasoningText,
    Status,
    TopLogprob,
    new_id,
)
from gateway.wire.responses.reply import IncompleteDetails, Response, ResponseError, ResponseUsage

_ENDS = {"completed": events.ResponseCompleted, "incomplete": events.ResponseIncomplete}


class ResponseWriter:
    """`push` for each token's delta, then `finish` or `fail`, then `end`. `flush` gives the events so far."""

    def __init__(self, response: Response, streams: bool) -> None:
        self.response, self._streams = response, streams
        self._unsent: list[bytes] = []
        self._events = 0
        self._item: OutputItem | None = None  # the one being written
        self._pieces: list[str] = []  # its text or arguments
        self._logprobs: list[Logprob] = []
        self._scored: list[ScoredToken] = []
        self._told = 0  # of `_scored`
        self._cut_short = False
        self._emit(events.ResponseCreated(response))
        self._emit(events.ResponseInProgress(response))

    def push(self, delta: Delta, reasoning_tokens: int) -> None:
        self._scored += delta.scored
        self._cut_short = delta.finish == "length"
        if delta.reasoning:
            if not isinstance(self._item, ReasoningItem):
                self._open(ReasoningItem(id=new_id("rs"), status="in_progress"))
            self._pieces.append(delta.reasoning)
            self._emit(events.ReasoningTextDelta(*self._place, 0, delta.reasoning))
        if delta.text:
            if not isinstance(self._item, OutputMessage):
                self._open_message()
            # A token's text may have been held back until now.
            due, self._told = self._scored[max(self._told, reasoning_tokens) :], len(self._scored)
            if not self._pieces and not delta.text[0].isspace():  # the blank lines after reasoning are in no item
                due = list(dropwhile(lambda entry: entry.token.data.isspace(), due))
            logprobs = [_logprob(entry) for entry in due if not entry.ends_turn]
            self._pieces.append(delta.text)
            self._logprobs += logprobs
            self._emit(events.OutputTextDelta(*self._place, 0, delta.text, logprobs))
        for piece in delta.calls:
            if piece.id is not None and piece.name is not None:
                self._open(FunctionCall(piece.id, piece.name, "", new_id("fc"), "in_progress"))
            if piece.arguments:
                self._pieces.append(piece.arguments)
                self._emit(events.ArgumentsDelta(*self._place, piece.arguments))

    def finish(self, usage: Usage) -> None:
        response = self.response
        response.usage = ResponseUsage.of(usage)
        # Clients read the last item, and an agent that gets only reasoning asks again.
        if self._item is None or (isinstance(self._item, ReasoningItem) and not self._cut_short):
            self._open_message()
        if self._cut_short:
            self._close("incomplete")
            response.status, response.incomplete_details = "incomplete", IncompleteDetails("max_output_tokens")
        else:
            self._close("completed")
            response.status, response.completed_at = "completed", int(time.time())

    def fail(self, error: RequestError, usage: Usage) -> None:
        self._close("incomplete")
        self.response.status, self.response.error = "failed", ResponseError("server_error", str(error))
        self.response.usage = ResponseUsage.of(usage)
        self._emit(events.ResponseErrorEvent(error.code, str(error), error.param))

    def end(self) -> None:
        self._emit(_ENDS.get(self.response.status, events.ResponseFailed)(self.response))

    def flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    @property
    def _place(self) -> tuple[str, int]:
        return self.response.output[-1].id, len(self.response.output) - 1

    def _open_message(self) -> None:
        self._open(OutputMessage(new_id("msg"), "in_progress", "assistant", []))

    def _open(self, item: OutputItem) -> None:
        self._close("completed")
        self._item, self._pieces, self._logprobs = item, [], []
        self._emit(events.OutputItemAdded(len(self.response.output), item))
        self.response.output.append(item)
        if not isinstance(item, FunctionCall):
            part = OutputText("") if isinstance(item, OutputMessage) else ReasoningText("")
            self._emit(events.ContentPartAdded(*self._place, 0, part))

    def _close(self, status: Status) -> None:
        if (item := self._item) is None:
            return
        self._item, item.status, text = None, status, "".join(self._pieces)
        if isinstance(item, FunctionCall):
            item.arguments = text
            self._emit(events.ArgumentsDone(*self._place, item.name, text))
        else:
            if isinstance(item, OutputMessage):
                item.content = [OutputText(text, logprobs=self._logprobs)]
                self._emit(events.OutputTextDone(*self._place, 0, text, self._logprobs))
            else:
                item.content = [ReasoningText(text)]
                self._emit(events.ReasoningTextDone(*self._place, 0, text))
            self._emit(events.ContentPartDone(*self._place, 0, item.content[0]))
        self._emit(events.OutputItemDone(self._place[1], item))

    def _emit(self, body: events.Event) -> None:
        """Encodes at once, for what an event shows goes on changing."""
        if self._streams:
            body.sequence_number, self._events = self._events, self._events + 1
            self._unsent.append(named_event(body))


def _logprob(entry: ScoredToken) -> Logprob:
    return Logprob(*spelled(entry.token), [TopLogprob(*spelled(token)) for token in entry.top])
