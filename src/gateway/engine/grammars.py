"""Compiled grammars. A request waits here until its own is, while the steps go on."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from gateway.core.errors import one_line
from gateway.core.generation import Event, GenerationRequest, Grammar, Vocabularies, Vocabulary
from gateway.engine.guide import Guide

Compiled = tuple[LLMatcher, int]  # with its end token
Start = Callable[[Callable[[], Compiled]], Future[Compiled]]

_KEPT = 64


class GrammarPool:
    """`start` runs a job away from the steps, one at a time."""

    def __init__(self, start: Start) -> None:
        self._start, self._vocabularies = start, Vocabularies()
        self._cache: OrderedDict[Grammar, Future[Compiled]] = OrderedDict()  # least recently used first
        self._futures: dict[int, Future[Compiled]] = {}
        self._waiting: dict[int, GenerationRequest] = {}
        self._tokenizer = functools.lru_cache(4)(_tokenizer)

    @property
    def has_news(self) -> bool:
        return any(self._futures[request_id].done() for request_id in self._waiting)

    def learn(self, vocabulary: Vocabulary) -> None:
        self._vocabularies.add(vocabulary)

    def prepare(self, request_id: int, grammar: Grammar) -> None:
        if grammar not in self._cache:
            vocabulary = self._vocabularies[grammar.vocabulary]
            self._cache[grammar] = self._start(lambda: _compile(self._tokenizer(vocabulary), grammar.lark))
        self._cache.move_to_end(grammar)
        self._futures[request_id] = self._cache[grammar]
        if len(self._cache) > _KEPT:
            self._cache.popitem(last=False)

    def add(self, request: GenerationRequest) -> None:
        """After `prepare`, once it waits for nothing else."""
        self._waiting[request.id] = request

    def remove(self, request_id: int) -> None:
        self._waiting.pop(request_id, None)
        self._futures.pop(request_id, None)

    def advance(self) -> tuple[list[tuple[GenerationRequest, Guide]], list[Event]]:
        """The requests that can run now, and the last events of those whose grammar can't be compiled."""
        ready, failed = [], []
        for request in [request for request in self._waiting.values() if self._futures[request.id].done()]:
            try:
                matcher, end = self._futures[request.id].result()
                ready.append((request, Guide(matcher.deep_copy(), end, request.params.stop_ids)))
            except Exception as error:
                failed.append(Event(request.id, error=f"The reply's format can't be compiled: {one_line(error)}"))
            self.remove(request.id)
        return ready, failed


class _Tokens:
    """What llguidance reads of a tokenizer. Our grammars force no tokens, so it never has to encode."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.tokens, b"<end>"]
        self.eos_token_id, self.bos_token_id = len(vocabulary.tokens), None
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))


def _compile(tokenizer: LLTokenizer, lark: str) -> Compiled:
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher, tokenizer.eos_token
