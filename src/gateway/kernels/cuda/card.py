"""What a launch depends on, other than its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def _launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    kernel[grid](*arguments, **constants)


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    processors: int
    launch: Callable[..., None] = _launch  # tests put a compiler here, or a check of the arguments

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":  # Triton's interpreter, where each program is slow
            return cls((8, 0), 2)
        properties = torch.cuda.get_device_properties(device)
        return cls((properties.major, properties.minor), properties.multi_processor_count)

    def has_fast_dot(self, dtype: torch.dtype) -> bool:
        """Triton uses tensor cores only from Ampere on. Without them, a `dot` is unrolled, and tiles must be small."""
        return self.capability >= (8, 0) and dtype != torch.float32
