"""Runs the engine's steps on our decoder."""

import functools

import torch
from torch import Tensor

from gateway.engine.runner import Limits, Outcome
from gateway.engine.sequence import Chunk, Sequence
from gateway.kernels.protocol import PAGE_SIZE
from gateway.runtime.decoder import Activations, Decoder
from gateway.runtime.forward import Forward
from gateway.runtime.inputs import StepInputs
from gateway.runtime.outcomes import LOGIT_ROWS, Readout
from gateway.runtime.transfer import upload

# A CPU's products are at full speed well below its number of rows, and a longer step would only delay the decodes.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 2048
_STEP_SEQUENCES = 128


class DecoderRunner:
    def __init__(self, decoder: Decoder, slots: dict[str, int]) -> None:
        """`slots` gives each adapter's, by digest."""
        kernels, shape = decoder.kernels, decoder.shape
        self._decoder, self._kernels, self._slots = decoder, kernels, slots
        self._step_tokens = _CPU_STEP_TOKENS if kernels.device.type == "cpu" else _GPU_STEP_TOKENS
        self._longest = -(-shape.context_length // PAGE_SIZE)  # in pages
        self._inputs = StepInputs(self._step_tokens, _STEP_SEQUENCES, self._longest, shape.rope, kernels.device)
        self._activations = Activations.allocate(kernels, shape, self._step_tokens)
        self._chosen = kernels.buffer(LOGIT_ROWS, shape.hidden_size)
        self._logits = kernels.buffer(LOGIT_ROWS, shape.vocab_size)

    def allocate(self, memory: int) -> Limits:
        shape = self._decoder.shape
        page_bytes = self._kernels.page_bytes(shape.heads) * len(self._decoder.layers)
        pages = min(max(memory // page_bytes - 1, 0), _STEP_SEQUENCES * self._longest)  # one more is for padding
        self._forward = Forward(self._decoder, self._inputs, self._activations, pages)
        return Limits(
            pages=pages,
            page_size=PAGE_SIZE,
            step_tokens=self._step_tokens,
            step_sequences=_STEP_SEQUENCES,
            rope_border=shape.rope.border,
        )

    def capture(self) -> bool:
        return self._forward.capture(self._kernels.graph_rows)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[Outcome]:
        outcomes = {chunk: Outcome() for chunk in chunks}
        # An adapter's weights are read once for each run of its rows.
        ordered = sorted(chunks, key=self._slot)
        hidden = self._forward.run(ordered, [self._slot(chunk) for chunk in ordered])

        readout = Readout(self._kernels.device, self._kernels.dtype)
        last_rows, sampled, row = [], [], 0
        for chunk in ordered:
            offset, row = row - chunk.start, row + chunk.end - chunk.start  # position + offset = row
            if wanted := chunk.sequence.unscored:
                positions = range(wanted.start, min(wanted.stop, chunk.end))
                readout.score(
                    outcomes[chunk], chunk.sequence, positions, functools.partial(self._logits_at, hidden, offset)
                )
            if chunk.samples:
                last_rows.append(row - 1)
                sampled.append((chunk.sequence, outcomes[chunk]))
        for start in range(0, len(sampled), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            readout.sample(sampled[part], self._logits_of(hidden[upload(last_rows[part], hidden.device)]))
        readout.finish()
        return list(outcomes.values())

    def release(self, sequence: Sequence) -> None:
        """All of a sequence's state is in its pages."""

    def _slot(self, chunk: Chunk) -> int:
        adapter = chunk.sequence.request.adapter
        return self._slots[adapter] if adapter else 0

    def _logits_at(self, hidden: Tensor, offset: int, positions: range) -> Tensor:
        return self._logits_of(hidden[positions.start + offset : positions.stop + offset])

    def _logits_of(self, hidden: Tensor) -> Tensor:
        logits = self._logits[: len(hidden)]
        self._decoder.head.apply(logits, self._chosen[: len(hidden)].copy_(hidden))
        return logits
