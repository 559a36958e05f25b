"""Tensors in anonymous mappings: zeroed, resident only once touched, and on huge pages where the system has them."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    huge = size >= 4 * _HUGE_PAGE
    memory = mmap.mmap(-1, size + huge * _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge and sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE if huge else 0
    return raw[start : start + size].view(dtype).view(shape)


class Arena:
    """Lays weights end to end, so that small ones share huge pages, and a prefetch runs on into the next."""

    def __init__(self, mapping_bytes: int) -> None:
        self._mapping_bytes = mapping_bytes
        self._rest = torch.empty(0, dtype=torch.uint8)
        self._used = 0

    @property
    def resident_bytes(self) -> int:
        return self._used + -self._used % _HUGE_PAGE

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        aligned = size + -size % 64
        if aligned > len(self._rest):
            self._rest, self._used = lazy_zeros((max(aligned, self._mapping_bytes),), torch.uint8), self.resident_bytes
        taken, self._rest = self._rest[:size], self._rest[aligned:]
        self._used += aligned
        return taken.view(dtype).view(shape)
