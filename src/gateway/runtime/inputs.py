"""A step's chunks as tensors, always at the same addresses."""

import torch

from gateway.engine.sequence import Chunk
from gateway.kernels.protocol import Batch, HostRows
from gateway.runtime.rope import Rope
from gateway.runtime.transfer import pinned

_TOKENS, _POSITIONS, _SEQUENCES, _SLOTS, _LONG_ROPE = range(5)


class StepInputs:
    """The pinned buffers are free to be filled again because every step ends by waiting for the device."""

    def __init__(self, rows: int, sequences: int, pages: int, rope: Rope, device: torch.device) -> None:
        self._rope = Rope(rope.frequencies.to(device), rope.scale, rope.border)
        self._host_rows = pinned(torch.zeros(5, rows, dtype=torch.int32), device)
        self._host_tables = pinned(torch.zeros(sequences + 1, pages, dtype=torch.int32), device)  # one for padding
        self._rows, self._tables = self._host_rows.to(device), self._host_tables.to(device)  # on a CPU, the same ones
        self._cos, self._sin = torch.zeros(2, rows, rope.frequencies.shape[1], device=device)
        self.tokens = self._rows[_TOKENS]
        self._values, self._pages = self._host_rows.numpy(), self._host_tables.numpy()

    def batch(self, rows: int, decodes_only: bool = False) -> Batch:
        _, positions, sequences, slots, _ = self._rows[:, :rows]
        host = HostRows(*self._host_rows[_POSITIONS:_LONG_ROPE, :rows])
        angles = self._cos[:rows], self._sin[:rows]
        return Batch(positions, sequences, slots, self._tables, *angles, host, decodes_only)

    def fill(self, chunks: list[Chunk], slots: list[int], rows: int, spare_page: int) -> None:
        """Rows beyond the chunks' are padding, and write to `spare_page`."""
        columns: list[list[int]] = [[], [], [], [], []]
        for index, (chunk, slot) in enumerate(zip(chunks, slots, strict=True)):
            sequence, count = chunk.sequence, chunk.rows
            columns[_TOKENS] += chunk.tokens
            columns[_POSITIONS] += range(chunk.start, chunk.start + count)
            columns[_SEQUENCES] += [index] * count
            columns[_SLOTS] += [slot] * count
            columns[_LONG_ROPE] += [int(sequence.long_rope)] * count
            self._pages[index, : len(sequence.pages)] = sequence.pages
        filled = len(columns[_TOKENS])
        self._values[:, :filled] = columns
        if filled < rows:
            self._values[:, filled:rows] = 0
            self._values[_SEQUENCES, filled:rows] = len(chunks)
            self._pages[len(chunks), 0] = spare_page
        if self._rows is not self._host_rows:
            self._rows.copy_(self._host_rows, non_blocking=True)
            self._tables[: len(chunks) + 1].copy_(self._host_tables[: len(chunks) + 1], non_blocking=True)
        long = self._rows[_LONG_ROPE, :rows] if any(columns[_LONG_ROPE]) else None
        self._rope.fill(self._cos[:rows], self._sin[:rows], self._rows[_POSITIONS, :rows], long)
