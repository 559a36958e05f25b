"""The LoRAs of a fused projection's parts as one: `b(scales * a(x))`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gateway.kernels.protocol import LoraPart


@dataclass(frozen=True)
class StackedLora:
    """B is block-diagonal, so each panel of its outputs keeps only the ranks that it needs."""

    a: Tensor  # [rank, inputs]
    scales: Tensor  # float32 [rank]
    b: Tensor  # [outputs, width]
    starts: Tensor  # int32 [panels]: the first of a panel's `width` ranks


def stack(parts: Sequence[LoraPart], outputs: int, panel: int, multiple: int) -> StackedLora:
    """The rank, the width and the starts are multiples of `multiple`."""
    a = torch.cat([part.a for part in parts])
    scales = torch.cat([torch.full((len(part.a),), float(part.scale)) for part in parts])
    padding = -len(a) % multiple
    rank, panels = len(a) + padding, -(-outputs // panel)
    b = torch.zeros(outputs, rank)
    starts, ends = torch.full((panels,), rank), torch.zeros(panels, dtype=torch.int64)
    column = 0
    for part in parts:
        rows, columns = part.b.shape
        b[part.offset : part.offset + rows, column : column + columns] = part.b
        touched = slice(part.offset // panel, -(-(part.offset + rows) // panel))
        starts[touched] = starts[touched].clamp(max=column - column % multiple)
        ends[touched] = column + columns
        column += columns
    width = int((ends - starts).max())
    width += -width % multiple
    starts = starts.clamp(max=rank - width)
    b = b.gather(1, starts.repeat_interleave(panel)[:outputs, None] + torch.arange(width))
    return StackedLora(pad(a, (0, 0, 0, padding)), pad(scales, (0, padding)), b, starts.int())
