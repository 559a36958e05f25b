"""A step's chunks as tensors, always at the same addresses."""

import numpy
import torch

from gateway.engine.sequence import Chunk
from gateway.kernels.protocol import Batch
from gateway.runtime.rope import Rope

_TOKENS, _POSITIONS, _SEQUENCES, _SLOTS, _LONG_ROPE = range(5)


class StepInputs:
    def __init__(self, rows: int, sequences: int, pages: int, rope: Rope, device: torch.device) -> None:
        self._rope = Rope(rope.frequencies.to(device), rope.scale, rope.border)
        self._host_rows = torch.zeros(5, rows, dtype=torch.int32)
        self._host_tables = torch.zeros(sequences, pages, dtype=torch.int32)
        self._rows, self._tables = self._host_rows.to(device), self._host_tables.to(device)  # on a CPU, the same ones
        self._cos, self._sin = torch.zeros(2, rows, rope.frequencies.shape[1], device=device)

    def batch(self, rows: int) -> Batch:
        tokens, positions, sequences, slots, _ = self._rows[:, :rows]
        return Batch(tokens, positions, sequences, slots, self._tables, self._cos[:rows], self._sin[:rows])

    def fill(self, chunks: list[Chunk], slots: list[int]) -> int:
        """Returns the number of rows."""
        values, tables = self._host_rows.numpy(), self._host_tables.numpy()
        rows = 0
        for index, (chunk, slot) in enumerate(zip(chunks, slots, strict=True)):
            sequence, span = chunk.sequence, slice(rows, rows + chunk.end - chunk.start)
            values[_TOKENS, span] = sequence.tokens[chunk.start : chunk.end]
            values[_POSITIONS, span] = numpy.arange(chunk.start, chunk.end)
            values[_SEQUENCES, span] = index
            values[_SLOTS, span] = slot
            values[_LONG_ROPE, span] = sequence.long_rope
            tables[index, : len(sequence.pages)] = sequence.pages
            rows = span.stop
        if self._rows is not self._host_rows:
            self._rows.copy_(self._host_rows)
            self._tables[: len(chunks)].copy_(self._host_tables[: len(chunks)])
        self._rope.fill(
            self._cos[:rows], self._sin[:rows], self._rows[_POSITIONS, :rows], self._rows[_LONG_ROPE, :rows]
        )
        return rows
