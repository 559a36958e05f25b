"""The best kernels that this machine has and that pass their check."""

import logging

import torch

from gateway.core.errors import LoadError
from gateway.kernels import probes
from gateway.kernels.cpu import abi
from gateway.kernels.cpu.kernels import CpuKernels
from gateway.kernels.protocol import Kernels
from gateway.kernels.reference import ReferenceKernels

log = logging.getLogger(__name__)


def select_kernels(device: torch.device, dtype: torch.dtype, wanted: str = "auto") -> Kernels:
    """`wanted` forces one instruction level of the CPU kernels, or the reference."""
    if device.type != "cpu" or wanted == "reference":
        return ReferenceKernels(device, dtype)
    try:
        levels, reason = abi.supported_levels(), "this CPU lacks AVX2"
    except OSError as error:
        levels, reason = [], str(error)
    if wanted != "auto":
        if wanted not in levels:
            reason = f"this CPU has only {', '.join(levels)}" if levels else reason
            raise LoadError(f"the {wanted} kernels can't run: {reason}. Use --kernels auto.")
        levels = levels[levels.index(wanted) :]
    for level in levels:
        wrong = probes.mismatches(CpuKernels(level, dtype))
        if not wrong:
            return CpuKernels(level, dtype)
        log.error("dropping the %s kernels, which disagree with the reference in: %s", level, ", ".join(wrong))
        reason = "they failed their check"
    log.warning("using the slower torch reference instead of the C kernels: %s", reason)
    return ReferenceKernels(device, dtype)
