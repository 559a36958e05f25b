"""One choice: the engine's events in, text out."""

from gateway.core.calls import Delta, Echo, ScoredToken, Token
from gateway.core.generation import Event, GenerationRequest, Logprobs
from gateway.text.output import OutputText, token_offsets
from gateway.text.tokenizer import Tokenizer


class Choice:
    def __init__(
        self, request: GenerationRequest, tokenizer: Tokenizer, stops: list[str], echo: str | None, show_special: bool
    ) -> None:
        self.request = request
        self.generated = 0
        self._tokenizer, self._echo = tokenizer, echo
        self._text = OutputText(tokenizer, stops, show_special)
        self._prompt_logprobs: list[Logprobs] = []

    def advance(self, event: Event, delta: Delta) -> None:
        """Adds to `delta` what the event brings."""
        self._prompt_logprobs += event.prompt_logprobs
        if event.token is None and event.finish is None:
            return
        if self._echo is not None and not self.generated:
            delta.echo = Echo(self._echo, self._scored_prompt(self._echo))
        if event.token is not None:
            self.generated += 1
            ends_turn = event.finish == "stop"
            if event.logprobs:
                offset = len(self._echo or "") + self._text.length
                delta.scored.append(self._scored(event.token, event.logprobs, offset, ends_turn))
            if not ends_turn:
                delta.text += self._text.push(event.token, may_stop=self.generated > self.request.params.min_tokens)
        if event.finish:
            delta.text += self._text.finish()
        delta.finish = "stop" if self._text.stopped else event.finish

    def _scored_prompt(self, text: str) -> list[ScoredToken]:
        if not self.request.params.score_prompt:
            return []
        ids = self.request.prompt
        entries = zip(ids, [None, *self._prompt_logprobs], token_offsets(self._tokenizer, ids, text), strict=True)
        return [self._scored(*entry) for entry in entries]

    def _scored(self, token: int, logprobs: Logprobs | None, offset: int, ends_turn: bool = False) -> ScoredToken:
        top = [self._token(*other) for other in logprobs.top] if logprobs else []
        return ScoredToken(self._token(token, logprobs.chosen if logprobs else None), top, offset, ends_turn)

    def _token(self, token: int, logprob: float | None) -> Token:
        return Token(token, self._tokenizer.token_bytes(token), logprob, token in self._tokenizer.special_ids)
