"""Runs the engine's steps on our decoder."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from gateway.engine.runner import Limits, Outcome
from gateway.engine.sequence import Chunk, Sequence
from gateway.kernels.protocol import PAGE_SIZE
from gateway.runtime.decoder import Activations, Decoder
from gateway.runtime.inputs import StepInputs
from gateway.runtime.outcomes import LOGIT_ROWS, sample_into, score_into

# A CPU's products are at full speed well below this many rows, and a longer step would only delay the decodes.
STEP_TOKENS = {"cpu": 256, "cuda": 2048}
STEP_SEQUENCES = 128
_KEPT_RECORDINGS = 64


class DecoderRunner:
    def __init__(self, decoder: Decoder, slots: dict[str, int]) -> None:
        """`slots` gives each adapter's, by digest."""
        self._decoder, self._kernels, self._slots = decoder, decoder.kernels, slots
        self._recording = functools.lru_cache(_KEPT_RECORDINGS)(self._record)

    def allocate(self, memory: int) -> Limits:
        kernels, shape = self._kernels, self._decoder.shape
        rows, longest = STEP_TOKENS[kernels.device.type], -(-shape.context_length // PAGE_SIZE)
        page_bytes = kernels.page_bytes(shape.heads) * len(self._decoder.layers)
        pages = min(memory // page_bytes, STEP_SEQUENCES * longest)
        self._caches = [kernels.cache(max(pages, 1), shape.heads) for _ in self._decoder.layers]
        self._inputs = StepInputs(rows, STEP_SEQUENCES, min(pages, longest), shape.rope, kernels.device)
        self._activations = Activations.allocate(kernels, shape, rows)
        self._chosen = kernels.buffer(LOGIT_ROWS, shape.hidden_size)
        self._logits = kernels.buffer(LOGIT_ROWS, shape.vocab_size)
        return Limits(
            pages=pages,
            page_size=PAGE_SIZE,
            step_tokens=rows,
            step_sequences=STEP_SEQUENCES,
            rope_border=shape.rope.border,
        )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        outcomes = {chunk: Outcome() for chunk in chunks}
        # An adapter's weights are read once for each run of its rows.
        ordered = sorted(chunks, key=self._slot)
        rows = self._inputs.fill(ordered, [self._slot(chunk) for chunk in ordered])
        self._recording(rows)()

        last_rows, sampled, row = [], [], 0
        for chunk in ordered:
            offset, row = row - chunk.start, row + chunk.end - chunk.start  # position + offset = row
            if wanted := chunk.sequence.unscored:
                positions = range(wanted.start, min(wanted.stop, chunk.end))
                logits = functools.partial(self._logits_at, offset=offset)
                score_into(outcomes[chunk], chunk.sequence, positions, logits, self._kernels.dtype)
            if chunk.samples:
                last_rows.append(row - 1)
                sampled.append((chunk.sequence, outcomes[chunk]))
        for start in range(0, len(sampled), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            sample_into(sampled[part], self._logits_of(last_rows[part]), self._kernels.dtype)
        return list(outcomes.values())

    def release(self, sequence: Sequence) -> None:
        """All of a sequence's state is in its pages."""

    def _slot(self, chunk: Chunk) -> int:
        adapter = chunk.sequence.request.adapter
        return self._slots[adapter] if adapter else 0

    def _record(self, rows: int) -> Callable[[], None]:
        batch, activations = self._inputs.batch(rows), self._activations.first(rows)
        return self._kernels.capture(lambda: self._decoder.forward(batch, activations, self._caches))

    def _logits_at(self, positions: range, offset: int) -> Tensor:
        return self._logits_of([position + offset for position in positions])

    def _logits_of(self, rows: list[int]) -> Tensor:
        chosen, logits = self._chosen[: len(rows)], self._logits[: len(rows)]
        chosen.copy_(self._activations.hidden[rows])
        self._decoder.head.apply(logits, chosen)
        return logits
