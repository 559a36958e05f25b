"""The measured rows: in a JSON file that grows from run to run, and as Markdown."""

import json
import statistics
from itertools import groupby
from pathlib import Path

import msgspec
from limits import Machine

ENOUGH = 0.8  # of the hardware's limit, where the target would take more


class Result(msgspec.Struct, kw_only=True):
    row: str
    place: int  # in the table
    model: str
    cpu: str
    cores: int
    kernels: str
    extra: dict  # fields sent to both sides
    workload: str
    unit: str
    ours: str
    against: str
    against_peer: bool
    our_rates: list[float]
    their_rates: list[float]
    target: float
    limit: float  # our rate at the most, without speculation
    speculates: bool
    machine: Machine

    @property
    def setting(self) -> tuple[str, str, int, str]:
        return self.model, self.cpu, self.cores, self.kernels

    @property
    def rates(self) -> tuple[float, float]:
        return statistics.median(self.our_rates), statistics.median(self.their_rates)

    @property
    def ratio(self) -> float:
        return self.rates[0] / self.rates[1]

    @property
    def share(self) -> float:
        return self.rates[0] / self.limit

    @property
    def verdict(self) -> str:
        if self.ratio >= self.target:
            return "met"
        return "met by share" if self.share >= ENOUGH and not self.speculates else "missed"


def read(path: Path) -> list[Result]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Result]) if path.exists() else []
    except msgspec.MsgspecError as error:
        raise SystemExit(f"error: {path} does not hold results of versus_peer.py: {error}") from None


def add(path: Path, result: Result) -> None:
    """It replaces an earlier result of the same row, model, CPU and kernels."""
    kept = [each for each in read(path) if (each.setting, each.row) != (result.setting, result.row)]
    ordered = sorted([*kept, result], key=lambda each: (each.setting, each.place))
    draft = path.with_name(f"{path.name}.new")
    draft.write_text("[\n" + ",\n".join(json.dumps(msgspec.to_builtins(each)) for each in ordered) + "\n]\n")
    draft.replace(path)


def line(result: Result) -> str:
    (ours, theirs), machine = result.rates, result.machine
    cells = [result.workload, result.ours, result.against, f"{ours:.1f}", f"{theirs:.1f}", f"{result.ratio:.2f}"]
    cells += [f"{result.target:g}", f"{result.share:.0%}", f"{machine.bytes_s / 1e9:.0f}, {machine.flops_s / 1e9:.0f}"]
    return f"| {' | '.join(cells)} | {len(result.our_rates)} | {result.verdict} |"


def tables(results: list[Result]) -> str:
    lines = []
    for (model, cpu, cores, kernels), rows in groupby(results, lambda each: each.setting):
        lines += [f"{model} on {cores} cores of {cpu}, kernels: {kernels}", ""]
        lines += [
            "| Workload | Ours | Against | Our tokens/s | Theirs | Ratio | Target | Share of the limit "
            "| GB/s, GFLOP/s | Runs | Verdict |",
            "|---" * 11 + "|",
        ]
        lines += [*map(line, rows), ""]
    return "\n".join(lines)
