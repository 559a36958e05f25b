"""One sequence's place in its grammar."""

from collections.abc import Iterator

from llguidance import LLMatcher

from gateway.core.errors import one_line


class Guide:
    """The matcher's own end token is the last of its vocabulary, and none of the model's: ours vary by request."""

    def __init__(self, matcher: LLMatcher, end: int, stop_ids: frozenset[int]) -> None:
        self._matcher, self._end, self._stop_ids = matcher, end, stop_ids
        self.exhausted = False  # the latest mask had no token, so the one that was sampled is void

    def mask(self) -> bytearray:
        """A bit for each token that may come next. A stop id may only where the text is complete."""
        bits, complete = bytearray(self._matcher.compute_bitmask()), self._matcher.is_accepting()
        for token in (self._end, *self._stop_ids):
            bits[token >> 3] &= ~(1 << (token & 7))
        for token in self._stop_ids if complete else ():
            bits[token >> 3] |= 1 << (token & 7)
        self.exhausted = self._matcher.is_error() or bits == bytes(len(bits))
        return bits

    def masks_after(self, draft: list[int]) -> Iterator[bytearray]:
        """The mask after each token of a draft, as far as the text could go on there. It leaves this guide as it is."""
        ahead = Guide(self._matcher.deep_copy(), self._end, self._stop_ids)
        for token in draft:
            ahead.advance(token)
            if ahead.ended:
                return
            mask = ahead.mask()
            if ahead.exhausted:
                return
            yield mask

    def advance(self, token: int) -> None:
        if not self.exhausted and token not in self._stop_ids:
            self._matcher.consume_token(token)

    @property
    def ended(self) -> bool:
        """Nothing can follow. Unless there is an `error`, the text is complete."""
        return self.exhausted or self._matcher.is_stopped()

    @property
    def error(self) -> str | None:
        if not self.ended or (not self._matcher.is_error() and self._matcher.is_accepting()):
            return None
        why = self._matcher.get_error().partition("\n")[0]
        if not why or why == "NoExtensionBias":
            return "No token can go on with the reply's format. Check that some text fits it, without a stop token."
        return f"The reply's format is too complex to follow. Simplify it. ({one_line(ValueError(why))})"
