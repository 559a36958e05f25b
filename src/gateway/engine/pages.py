"""The pages of the KV cache: who holds each, and which prefix it still contains."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_key(adapter: str | None, long_rope: bool, owner: str) -> bytes:
    """All that a page's content depends on, other than tokens; and who may find it."""
    return hashlib.sha256(f"{adapter or ''}:{long_rope}:{owner}".encode()).digest()


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class PagePool:
    """A page is untouched, empty, held by sequences, or idle: held by none, but still in the prefix cache."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._touched = 0
        self._empty: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def cost(self, fresh: int, shared: Sequence[int]) -> int:
        """How many available pages `take` would use."""
        return fresh + sum(page in self._idle for page in shared)

    def take(self, fresh: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` pages and `fresh` more; or none, if there are too few."""
        if self.cost(fresh, shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._next_free() for _ in range(fresh))]
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is of no use without its start, so it is evicted first
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def clear_cache(self) -> None:
        self._empty.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()

    def check(self, held: Iterable[int]) -> None:
        """Asserts that every page is in one state, given each page that each sequence holds."""
        assert sorted(held) == sorted(page for page, count in self._holders.items() for _ in range(count))
        assert sorted([*self._empty, *self._idle, *self._holders]) == list(range(self._touched))
        assert self._touched <= self.size
        assert self._idle.keys() <= self._key_of.keys() <= self._idle.keys() | self._holders.keys()
        assert self._page_of == {key: page for page, key in self._key_of.items()}

    def _next_free(self) -> int:
        # An untouched page costs no memory yet, so it comes after the empty ones; an idle one may save a prefill.
        if self._empty:
            return self._empty.pop()
        if self._touched < self.size:
            self._touched += 1
            return self._touched - 1
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
