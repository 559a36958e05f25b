"""What more rows add to the time of a decode step, as measured here: it depends on the machine, weights and batch."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median_low

_SIZES = (1, 2, 3, 4, 5, 7, 9, 11, 15, 23, 31, 47, 63, 95, 127)  # a step has one of these numbers of drafted rows

_HOPED, _LEAST = 0.15, 0.02  # a row's cost while it is unknown, which is low so that it gets tried; and at best
_TRUSTED = 2  # measurements: the first step of a size may have to be recorded or compiled
_PLAIN_LASTS, _COST_LASTS = 48, 2048  # in steps


@dataclass
class _Measurements:
    costs: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    latest: int = 0


class Costs:
    """A cost is in tokens: those that plain steps would have made in the added time.

    Steps are compared with recent plain ones of the same batch, so a growing context or a busy machine cancels out.
    """

    def __init__(self) -> None:
        self._steps = self._plain_at = self._batch = 0
        self._plain: deque[float] = deque(maxlen=_TRUSTED)
        self._measured: dict[tuple[int, int], _Measurements] = {}

    def can_compare(self, batch: int) -> bool:
        """If not, the next step has to be a plain one."""
        return batch == self._batch and len(self._plain) == _TRUSTED and self._steps - self._plain_at < _PLAIN_LASTS

    def of_sizes(self, batch: int, most: int) -> Iterator[tuple[int, float]]:
        known_size, known_cost = 0, 0.0
        for size in (size for size in _SIZES if size <= most):
            measured = self._fresh(batch, size)
            if measured and len(measured.costs) >= _TRUSTED:
                known_size, known_cost = size, max(median_low(measured.costs), _LEAST * size)
            yield size, known_cost + _HOPED * (size - known_size)

    def note(self, batch: int, drafted: int, seconds: float) -> None:
        """`batch` is 0 for a step with a prefill."""
        self._steps += 1
        if batch != self._batch:
            self._batch = batch
            self._plain.clear()
        if not drafted:
            self._plain.append(seconds)
            self._plain_at = self._steps
        elif plain := min(self._plain, default=0):
            measured = self._measured[_kind(batch), drafted] = self._fresh(batch, drafted) or _Measurements()
            measured.costs.append((seconds / plain - 1) * batch)
            measured.latest = self._steps

    def _fresh(self, batch: int, size: int) -> _Measurements | None:
        """A size that was too costly is tried again after a while: it may have been noise."""
        measured = self._measured.get((_kind(batch), size))
        return measured if measured and self._steps - measured.latest < _COST_LASTS else None


def _kind(batch: int) -> int:
    """Two kinds of batch to each doubling."""
    return (batch * batch).bit_length()
