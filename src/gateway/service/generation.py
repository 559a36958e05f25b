"""A call that is being answered."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from gateway.core.calls import Call, Delta, Usage
from gateway.core.errors import EngineStopped, GenerationFailed, RequestError
from gateway.core.generation import Event, Vocabulary
from gateway.service.choice import Choice
from gateway.service.meter import Meter
from gateway.service.model import ServedModel

_MOST_UNREAD = 200_000  # tokens and alternatives: some tens of megabytes

_AT_ONCE = 1024  # events; a backlog must not stall the other streams


class TooSlow(RequestError):
    status = 408
    code = "client_too_slow"


class Generation:
    def __init__(self, model: ServedModel, call: Call, choices: list[Choice], vocabulary: Vocabulary | None) -> None:
        self.choices = choices  # prompt by prompt, `n` each
        self._model = model  # which keeps its engine and its adapter's files until the end
        self._engine, self._n, self._vocabulary = model.base.engine, call.n, vocabulary
        self._cached = [0] * len(choices)
        self.meter: Meter | None = None

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        return Usage(
            prompt_tokens=sum(len(choice.request.prompt) for choice in self.choices[:: self._n]),
            cached_tokens=sum(self._cached[:: self._n]),
            completion_tokens=sum(choice.generated for choice in self.choices),
            reasoning_tokens=sum(choice.reasoned for choice in self.choices),
        )

    async def deltas(self) -> AsyncGenerator[list[Delta]]:
        """Starts the work. Closing the generator cancels what is left of it."""
        inbox: asyncio.Queue[Event | RequestError] = asyncio.Queue()
        unfinished = {choice.request.id: index for index, choice in enumerate(self.choices)}
        adapter = self._model.copy.spec if self._model.copy else None
        requests = [choice.request for choice in self.choices]
        most_unread = _MOST_UNREAD // (1 + (requests[0].params.logprobs or 0))

        def listen(event: Event | EngineStopped) -> None:
            inbox.put_nowait(event)
            if inbox.qsize() == most_unread:
                self._engine.cancel(unfinished)
                inbox.put_nowait(TooSlow("The reply was read far more slowly than it was made. Read it as it comes."))

        try:
            self._engine.submit(requests, adapter, listen, self._vocabulary)
            while unfinished:
                events = [await inbox.get()]
                events += [inbox.get_nowait() for _ in range(min(inbox.qsize(), _AT_ONCE))]
                deltas, failure = self._apply(events, unfinished)
                if self.meter:
                    self._report(self.meter, events, is_done=not unfinished)
                if deltas:
                    yield deltas
                if failure:
                    raise failure
                if not inbox.empty():
                    await asyncio.sleep(0)
        except Exception as error:
            if self.meter:
                self.meter.fail(error)
            raise
        finally:
            self._engine.cancel(unfinished)

    async def collect(self) -> list[Delta]:
        """Each choice whole."""
        pieces: list[list[Delta]] = [[] for _ in self.choices]
        async with aclosing(self.deltas()) as stream:
            async for deltas in stream:
                for delta in deltas:
                    pieces[delta.choice].append(delta)
        return [Delta.joined(own) for own in pieces]

    def _report(self, meter: Meter, events: list[Event | RequestError], is_done: bool) -> None:
        gains = Counter(event.request for event in events if isinstance(event, Event) and event.token is not None)
        meter.advance(self.usage, max(gains.values(), default=0))
        if is_done:
            meter.outcome = "ok"

    def _apply(
        self, events: list[Event | RequestError], unfinished: dict[int, int]
    ) -> tuple[list[Delta], Exception | None]:
        deltas: list[Delta] = []
        for event in events:
            if isinstance(event, RequestError):
                return deltas, event if unfinished else None
            if (index := unfinished.get(event.request)) is None:
                continue  # it ran on past a stop string
            if event.error:
                return deltas, GenerationFailed(event.error)
            self._cached[index] = max(self._cached[index], event.cached_tokens)
            delta = Delta(index)
            self.choices[index].advance(event, delta)
            if delta.finish:
                self._engine.cancel([event.request])
                del unfinished[event.request]
            if delta != Delta(index):
                deltas.append(delta)
        return deltas, None
