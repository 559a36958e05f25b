"""What versus_peer.py compares: the sides, and the rows that set one against another."""

import argparse
import json
import urllib.request
from dataclasses import dataclass

from assets import ADAPTERS

from gateway.bench.stream import BenchError

TARGET_WITHOUT_BF16 = 1.1
_NO_PROXY = urllib.request.ProxyHandler({})


@dataclass(frozen=True)
class Ours:
    label: str
    server: str
    adapters: int = 0

    @property
    def models(self) -> list[str]:
        return ADAPTERS[: self.adapters] or ["base"]


@dataclass(frozen=True)
class Peer:
    label: str
    url: str

    @property
    def models(self) -> list[str]:
        return ["base"]  # it answers to any name

    def forget(self) -> None:
        """Its attention passes over all slots' tokens, so what earlier runs left there would slow it severalfold."""
        root, opener = self.url.rstrip("/").removesuffix("/v1"), urllib.request.build_opener(_NO_PROXY)
        try:
            with opener.open(f"{root}/props", timeout=30) as reply:
                slots = json.load(reply)["total_slots"]
            for slot in range(slots):
                opener.open(f"{root}/slots/{slot}?action=erase", b"{}", timeout=30).close()
        except OSError as error:
            raise BenchError(f"can't empty the slots of {self.label}: {error}. See docs/bench.md.") from None


@dataclass(frozen=True)
class Row:
    workload: str
    ours: Ours
    against: Ours | tuple[str, ...]  # or the options that give its peers, of which the fastest counts
    target: float


Side = Ours | Peer
BF16, FP16, SPECULATING = Ours("bf16", "bf16"), Ours("fp16", "fp16"), Ours("bf16, speculation", "speculating")
NF4, ONE, EIGHT = Ours("NF4", "nf4"), Ours("NF4, one adapter", "nf4", 1), Ours("NF4, 8 adapters", "nf4", 8)
_ANY_FORMAT = "--peer-16", "--peer-4"
ROWS = {
    "single-bf16": Row("single", BF16, ("--peer-16",), 1.2),
    "single-nf4": Row("single", NF4, ("--peer-4",), 1.3),
    "single-adapter": Row("single", ONE, ("--peer-lora",), 1.8),
    "batch-bf16": Row("batch", BF16, _ANY_FORMAT, 2),
    "batch-adapters": Row("batch", EIGHT, ("--peer-lora",), 2),
    "batch-bare": Row("batch", EIGHT, NF4, 0.85),
    "prefill-bf16": Row("prefill", BF16, _ANY_FORMAT, 2.3),
    "shared-bf16": Row("shared", BF16, _ANY_FORMAT, 4),
    "single-fp16": Row("single", FP16, BF16, 0.9),
    "rewriting-speculation": Row("rewriting", SPECULATING, BF16, 2),
    "single-speculation": Row("single", SPECULATING, BF16, 0.97),
    "batch-speculation": Row("batch", SPECULATING, BF16, 0.97),
}


def chosen_rows(words: list[str] | None) -> dict[str, Row]:
    names = {name: {name, *name.split("-")} for name in ROWS}
    if unknown := set(words or ()).difference(*names.values()):
        raise BenchError(f"no row is called {', '.join(sorted(unknown))}. The rows are {', '.join(ROWS)}.")
    return {name: row for name, row in ROWS.items() if not words or names[name].intersection(words)}


def rivals(name: str, given: argparse.Namespace) -> list[Side]:
    if isinstance(against := ROWS[name].against, Ours):
        return [against]
    if not all("=" in each for each in given.peer_16):
        raise BenchError("--peer-16 takes a format and a URL, as in f16=http://127.0.0.1:8101.")
    offered = {
        "--peer-16": [each.split("=", 1) for each in given.peer_16],
        "--peer-4": [("IQ4_NL", given.peer_4)] if given.peer_4 else [],
        "--peer-lora": [("IQ4_NL, one adapter", given.peer_lora)] if given.peer_lora else [],
    }
    options = against[:1] if given.only_16_bit else against
    if missing := [option for option in options if not offered[option]]:
        raise BenchError(f"the row {name} needs {' and '.join(missing)}. Give that, or choose others with --rows.")
    return [Peer(f"{given.peer_name} {label}", url) for option in options for label, url in offered[option]]
