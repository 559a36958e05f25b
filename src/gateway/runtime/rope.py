"""Rotary position angles."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # float32 [2, rotated dims / 2]: for short sequences, and for those past `border`
    scale: float = 1.0
    border: int | None = None

    def fill(self, cos: Tensor, sin: Tensor, positions: Tensor, long: Tensor | None) -> None:
        """Computed for each step's rows: a table for a context of 128k would take more memory than it saves time."""
        angles = positions[:, None] * self.frequencies[0 if long is None else long]
        torch.cos(angles, out=cos)
        torch.sin(angles, out=sin)
        if self.scale != 1:
            cos *= self.scale
            sin *= self.scale
