"""This machine's read bandwidth and GEMM rate, from probe.c compiled for it: `python benchmarks/machine.py`."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path

import psutil
from limits import Machine

_WITHOUT = {"auto": [], "avx512_bf16": [], "avx2": ["-mno-avx512f"]}
_WITHOUT |= {"avx512_vnni": ["-mno-avx512bf16"], "avx512": ["-mno-avx512bf16", "-mno-avx512vnni"]}
LEVELS = list(_WITHOUT)


def cores() -> int:
    """The servers are given this number too."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


@contextmanager
def probe(level: str = "auto") -> Iterator[Callable[[], Machine]]:
    """A forced level is held to its own instructions."""
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "probe"), Path(__file__).with_name("probe.c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", *_WITHOUT[level]]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True)
        yield lambda: Machine(*map(float, subprocess.check_output([program, str(cores())]).split()))


def described(machine: Machine) -> str:
    read, floats, integers = (rate / 1e9 for rate in astuple(machine))
    return f"reads {read:.1f} GB/s, GEMM {floats:.0f} GFLOP/s, and {integers:.0f} in integers"


if __name__ == "__main__":
    with probe() as measure:
        print(f"{cores()} cores: {described(measure())}")
