"""Continuous batching: one token budget a step, shared by decodes and prefill chunks, oldest sequence first."""

from collections import deque
from collections.abc import Callable

from gateway.core.generation import Event, GenerationRequest
from gateway.engine.guide import Guide
from gateway.engine.pages import PagePool
from gateway.engine.runner import Limits, Outcome
from gateway.engine.sequence import Chunk, Sequence


class Scheduler:
    def __init__(self, limits: Limits, on_release: Callable[[Sequence], None]) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of admission, so only the last can be in mid-prefill
        self._live: dict[int, Sequence] = {}
        self._on_release = on_release

    def add(self, request: GenerationRequest, guide: Guide | None = None) -> None:
        # The oldest sequence may take every page, so each one ends if it fits alone.
        assert self._pages_for(len(request.prompt) + request.params.max_tokens) <= self.limits.pages
        sequence = self._live[request.id] = Sequence(request, guide)
        if self._crosses_rope_border(sequence):
            sequence.use_long_rope()
        self.waiting.append(sequence)

    def remove(self, request_id: int) -> None:
        if (sequence := self._live.pop(request_id, None)) is None:
            return
        if sequence.pages:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self.limits.step_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            if not self._grow(sequence):
                self._preempt(self.running[-1])
                continue
            chunk = Chunk(sequence, sequence.computed, min(len(sequence.tokens), sequence.computed + budget))
            self._publish(chunk)
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        return chunks

    def commit(self, chunk: Chunk, outcome: Outcome) -> Event | None:
        sequence = chunk.sequence
        sequence.computed = chunk.end
        sequence.scored += len(outcome.prompt_logprobs)
        event = Event(
            sequence.request.id, outcome.token, outcome.logprobs, outcome.prompt_logprobs, error=outcome.error
        )
        if not chunk.is_last and not event.prompt_logprobs and not event.error:
            return None
        if not sequence.generated:
            event.cached_tokens = sequence.cached_tokens or 0
        if event.error:
            self.pool.clear_cache()  # it may have offered pages that were never filled, or hold NaN
        elif chunk.is_last:
            sequence.accept(event)
        if event.is_last:
            self.remove(event.request)
        elif self._crosses_rope_border(sequence):
            sequence.use_long_rope()
            self._preempt(sequence)
        return event

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.limits.step_sequences:
            return False
        sequence, size = self.waiting[0], self.limits.page_size
        shared = self.pool.find(sequence.key(page, size) for page in range(sequence.reusable // size))
        # Pages for the whole prompt at once: a prefill that had to stop halfway would be wasted.
        pages = self.pool.take(self._pages_for(len(sequence.tokens)) - len(shared), shared)
        if pages is None:
            return False
        sequence.pages, sequence.computed = pages, len(shared) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        if missing := self._pages_for(len(sequence.tokens)) - len(sequence.pages):
            if (pages := self.pool.take(missing)) is None:
                return False
            sequence.pages += pages
        return True

    def _publish(self, chunk: Chunk) -> None:
        """Offers pages before the step fills them, so that requests which arrive together compute a prefix once."""
        if self.limits.shares_prefixes:
            size = self.limits.page_size
            for page in range(chunk.start // size, chunk.end // size):
                self.pool.publish(chunk.sequence.pages[page], chunk.sequence.key(page, size))

    def _preempt(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._on_release(sequence)

    def _crosses_rope_border(self, sequence: Sequence) -> bool:
        border = self.limits.rope_border
        return border is not None and not sequence.long_rope and len(sequence.tokens) > border

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)
