"""Servers in processes of their own, for the benchmarks."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from workloads import WARM_UP, output_rate

GATEWAY = ["-m", "gateway", "serve", "--port", "0", "--device", "cpu"]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def resident_bytes(self) -> int:
        """Of all its processes. What they share is counted for each."""
        process = psutil.Process(self.pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def serving(arguments: list[str], models: list[str]) -> Iterator[Server]:
    with (
        tempfile.TemporaryFile("a+") as log,
        tempfile.TemporaryDirectory() as state,
        subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | {"GATEWAY_STATE": state},
        ) as process,
    ):
        try:
            assert process.stdout
            if not (address := re.search(r":(\d+)/v1", process.stdout.readline())):
                log.seek(0)
                raise SystemExit(log.read())
            for model in models:
                output_rate(int(address[1]), [model], WARM_UP)
            yield Server(int(address[1]), process.pid)
        finally:
            process.terminate()


def cpu_name() -> str:
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"model name\s*: (.*)", info)
    level = next((flag for flag in ("avx512_bf16", "avx512f", "avx2") if f" {flag} " in info), "no AVX2")
    return f"{name[1]} ({level})" if name else "a CPU"
