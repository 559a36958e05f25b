"""Copies between the host and a GPU that don't wait for it. On a CPU they copy nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[Any], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """`torch.tensor(values, device=…)` would wait for all that is queued, and so would indexing with a list."""
    return pinned(torch.tensor(values, dtype=dtype), device).to(device, non_blocking=True)


def upload_bytes(data: bytearray, device: torch.device) -> Tensor:
    return pinned(torch.frombuffer(data, dtype=torch.uint8), device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Its values are there only after `wait`."""
    return tensor.to("cpu", non_blocking=True)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
