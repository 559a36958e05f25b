"""What each owner has of the running places and the pages, and who gives way to whom.

An owner's oldest sequence never gives way to a newcomer, and the oldest of all gives way to none. So each one ends.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from gateway.engine.pages import PagePool
from gateway.engine.sequence import Sequence


@dataclass
class _Share:
    sequences: list[Sequence] = field(default_factory=list)  # oldest first
    pages: int = 0


class Shares:
    """Owners share no page, so what the pool loses or gains by a sequence is its owner's."""

    def __init__(self, pool: PagePool, places: int) -> None:
        self._pool, self._places = pool, places
        self._of: dict[str, _Share] = {}

    def take(self, sequence: Sequence, fresh: int, shared: list[int]) -> bool:
        before = self._pool.available
        if (pages := self._pool.take(fresh, shared)) is None:
            return False
        share = self._of.setdefault(sequence.request.owner, _Share())
        if not sequence.pages:
            share.sequences.append(sequence)
        share.pages += before - self._pool.available
        sequence.pages += pages
        return True

    def release(self, sequence: Sequence) -> None:
        share, before = self._of[sequence.request.owner], self._pool.available
        self._pool.release(sequence.pages)
        sequence.pages = []
        share.sequences.remove(sequence)
        share.pages -= self._pool.available - before
        if not share.sequences:
            del self._of[sequence.request.owner]

    def poorest(self, owners: Iterable[str]) -> str | None:
        """By places or by pages, whichever an owner has the larger part of. Of equals, the first."""
        parts = {}
        for owner in owners:
            if (share := self._of.get(owner)) is None:
                return owner
            parts[owner] = max(len(share.sequences) / self._places, share.pages / self._pool.size)
        return min(parts, key=parts.__getitem__, default=None)

    def has_rivals(self, owner: str) -> bool:
        return len(self._of) > (owner in self._of)

    def most_dispensable(self) -> Sequence | None:
        """When the pages run out: the newest sequence of the owner with most, among those that have several."""
        several = [share for share in self._of.values() if len(share.sequences) > 1]
        return max(several, key=lambda share: share.pages).sequences[-1] if several else None

    def giving_way(self, owner: str, pages: int) -> list[Sequence]:
        """The sequences to preempt so that `owner` gets a place and `pages` more; none, if that would be unfair.

        A rival must be left with as much as the newcomer will have, so it can't take the same back. But every owner
        is entitled to one sequence, however large.
        """
        own = self._of.get(owner, _Share())
        rivals = [_Share(share.sequences[:], share.pages) for share in self._of.values() if share is not own]
        crowded = sum(len(share.sequences) for share in self._of.values()) >= self._places
        missing, victims, released = pages - self._pool.available, [], Counter[int]()
        while crowded or missing > 0:
            if not (rivals := [share for share in rivals if len(share.sequences) > 1]):
                return []
            rival = max(rivals, key=lambda share: len(share.sequences) if crowded else share.pages)
            victims.append(rival.sequences.pop())
            released.update(victims[-1].pages)
            freed = sum(released[page] == self._pool.holders(page) for page in victims[-1].pages)
            rival.pages -= freed
            fair = len(rival.sequences) > len(own.sequences) if crowded else rival.pages >= own.pages + pages
            if own.sequences and not fair:
                return []
            crowded, missing = False, missing - freed
        return victims
