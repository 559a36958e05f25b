"""Us beside llama.cpp, and beside ourselves, over HTTP on this machine's CPU. Run nothing else meanwhile.

    .venv/bin/python benchmarks/versus_peer.py --peer-16 f16=URL --peer-16 bf16=URL --peer-4 URL --peer-lora URL

Adds each row to a JSON file, and prints that file as Markdown. Exits with 1 if a row of this run misses its target.
"""

import argparse
import json
import random
import statistics
import sys
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import assets
import machine
import results
from assets import ADAPTERS, Assets
from limits import Cost, Machine
from rewriting import REWRITING
from servers import GATEWAY, cpu_level, cpu_name, note, starting
from tokenizers import Tokenizer

from gateway.bench.client import Client
from gateway.bench.load import Run, measure, warm_up
from gateway.bench.stream import BenchError
from gateway.bench.workloads import BATCH, PREFILL, SINGLE, WORDS, WORKLOADS, Workload
from gateway.cli.bench import count_up_to, json_object

LOADS = WORKLOADS | {"rewriting": REWRITING}
PEER_SAMPLING = {"top_k": 40, "min_p": 0.05}  # llama.cpp's defaults; without them it sorts the whole vocabulary
TARGET_WITHOUT_BF16 = 1.1
_NO_PROXY = urllib.request.ProxyHandler({})
_PREFILL_TRIAL = replace(PREFILL, requests=1, words=250)
_TRIALS = {
    "single": replace(SINGLE, requests=1, words=2, new_tokens=24),
    "batch": replace(BATCH, words=4, new_tokens=12),
    "prefill": _PREFILL_TRIAL,
    "shared": _PREFILL_TRIAL,
}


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


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--peer-16", action="append", default=[], metavar="FORMAT=URL", help="a 16-bit format; may be repeated")
    add("--peer-4", metavar="URL", help="IQ4_NL")
    add("--peer-lora", metavar="URL", help="IQ4_NL with the first adapter")
    add("--peer-name", default="llama.cpp")
    add("--rows", nargs="+", metavar="ROW", help=f"whole names, or either half of one: {', '.join(ROWS)}")
    add("--only-16-bit", action="store_true", help="IQ4_NL doesn't count as the peer's better format")
    add("--runs", type=count_up_to(100), default=3)
    add("--kernels", choices=machine.LEVELS, default="auto")
    add("--extra", type=json_object, default=PEER_SAMPLING, metavar="JSON", help="for both sides (%(default)s)")
    add("--results", type=Path, default=Path(__file__).with_name("results.json"), metavar="FILE")
    add("--show", action="store_true", help="measure nothing, and print the results so far")
    assets.add_arguments(parser)
    return parser.parse_args()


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


@contextmanager
def our_servers(names: set[str], files: Assets, kernels: str) -> Iterator[dict[str, str]]:
    """Their URLs. All stay up, for an idle one uses no CPU."""
    commands = {}
    for name in names:
        command = [*GATEWAY, f"base={files.float16() if name == 'fp16' else files.model}", "--kernels", kernels]
        command += ["--threads", str(machine.cores())] + ["--no-speculation"] * (name != "speculating")
        commands[name] = command + (["--quantize", "nf4", "--adapters", str(files.adapters())] if name == "nf4" else [])
    with ExitStack() as stack:
        waits = {name: stack.enter_context(starting(command)) for name, command in commands.items()}
        yield {name: wait().url for name, wait in waits.items()}


class Comparison:
    def __init__(self, given: argparse.Namespace, files: Assets, clients: dict[Side, Client]) -> None:
        self._given, self._files, self._clients = given, files, clients
        self._trials: dict[tuple[Side, Workload], float] = {}
        tokenizer = Tokenizer.from_file(str(files.model / "tokenizer.json"))
        self._word_tokens = len(tokenizer.encode(" " + " ".join(WORDS), add_special_tokens=False)) / len(WORDS)

    def rows(self, rows: dict[str, Row], probe: Callable[[], Machine]) -> Iterator[results.Result]:
        """A side that is in several rows of one workload is run once a round for all of them."""
        before = probe()
        for workload in dict.fromkeys(row.workload for row in rows.values()):
            pairs = {
                name: (row.ours, self._fastest(rivals(name, self._given), workload))
                for name, row in rows.items()
                if row.workload == workload
            }
            runs = self._alternate(_in_order(list(pairs.values())), workload)
            after = probe()
            note(f"the machine {machine.described(after)}")
            for name, (ours, theirs) in pairs.items():
                yield self._result(name, theirs, runs[ours], runs[theirs], before.best(after))
            before = after

    def _run(self, side: Side, workload: Workload, seed: int | None = None) -> Run:
        if isinstance(side, Peer):
            side.forget()
            warm_up(self._clients[side], side.models)  # so that it too has the template's opening cached
        run = measure(self._clients[side], side.models, workload, seed)
        if run.uneven:
            raise BenchError(f"{side.label} did not write the {workload.new_tokens} tokens asked for in each reply.")
        return run

    def _fastest(self, sides: list[Side], workload: str) -> Side:
        """By the better of two short trials. A side that is far behind gets no second."""
        if len(sides) == 1:
            return sides[0]
        trial = _TRIALS[workload]
        rates = {side: self._trials.get((side, trial), 0.0) for side in sides}
        untried = [side for side in sides if not rates[side]]
        for again in (False, True):
            close = [side for side in sides if rates[side] > 0.7 * max(rates.values())]
            for side in untried:
                if not again or (side in close and len(close) > 1):
                    rates[side] = self._trials[side, trial] = max(rates[side], self._run(side, trial).rate)
        note(f"trial for {workload}: " + ", ".join(f"{side.label} {rate:.1f}" for side, rate in rates.items()))
        return max(sides, key=rates.__getitem__)

    def _alternate(self, sides: list[Side], workload: str) -> dict[Side, list[Run]]:
        """In a round, all get the same new prompts. No two share a cache, for an adapter's pages are its own."""
        runs: dict[Side, list[Run]] = {side: [] for side in sides}
        for number in range(self._given.runs):
            seed = random.getrandbits(64)
            for side in reversed(sides) if number % 2 else sides:
                runs[side].append(run := self._run(side, LOADS[workload], seed))
                note(f"{workload}, {side.label}: {run.rate:.1f} {run.workload.unit} in {run.seconds:.1f} s")
        return runs

    def _limit(self, ours: Ours, runs: list[Run], hardware: Machine) -> float:
        load, replies = runs[0].workload, [reply for run in runs for reply in run.replies]
        prompt = statistics.mean(reply.prompt_tokens for reply in replies)
        known = min(reply.cached_tokens for reply in replies)  # the chat template's opening
        cost = Cost(self._files.shape, hardware, nf4=ours.server == "nf4", adapters=ours.adapters)
        shared = load.shared_words * self._word_tokens
        seconds = cost.seconds(load.clients, load.requests, prompt, load.new_tokens, known, shared)
        return load.requests * (prompt if load.counts_prompts else load.new_tokens) / seconds

    def _result(self, name: str, side: Side, ours: list[Run], theirs: list[Run], hardware: Machine) -> results.Result:
        row, given, is_peer = ROWS[name], self._given, isinstance(side, Peer)
        read = [sum(reply.prompt_tokens for reply in runs[0].replies) for runs in (ours, theirs)]
        if abs(read[0] - read[1]) > 0.03 * read[0]:
            raise BenchError(
                f"the same prompts are {read[0]} tokens for us and {read[1]} for {side.label}. "
                "Give it the same model and chat template."
            )
        has_bf16 = cpu_level() == "avx512_bf16" and given.kernels in ("auto", "avx512_bf16")
        return results.Result(
            row=name,
            place=list(ROWS).index(name),
            model=Path(given.model).name,
            cpu=cpu_name(),
            cores=machine.cores(),
            kernels=given.kernels,
            extra=given.extra,
            workload=row.workload,
            unit=LOADS[row.workload].unit,
            ours=row.ours.label,
            against=side.label if is_peer else f"our {side.label}",
            against_peer=is_peer,
            our_rates=[round(run.rate, 2) for run in ours],
            their_rates=[round(run.rate, 2) for run in theirs],
            target=TARGET_WITHOUT_BF16 if is_peer and not has_bf16 else row.target,
            limit=round(self._limit(row.ours, ours, hardware), 2),
            speculates=row.ours == SPECULATING,
            machine=hardware,
        )


def _in_order(pairs: list[tuple[Side, Side]]) -> list[Side]:
    """Each side once, near the side that it is compared with, for the machine's speed drifts."""
    order: list[Side] = []
    for pair in pairs:
        for side, other in (pair, pair[::-1]):
            if side not in order:
                order.insert(order.index(other) if other in order else len(order), side)
    return order


def compare(given: argparse.Namespace) -> list[results.Result]:
    rows, measured = chosen_rows(given.rows), []
    sides = {side for name, row in rows.items() for side in (row.ours, *rivals(name, given))}
    clients: dict[Side, Client] = {side: Client(side.url, extra=given.extra) for side in sides if type(side) is Peer}
    for side, client in clients.items():  # first, so that a wrong URL costs no time
        warm_up(client, side.models)
    files, ours = Assets(given.model, given.work), [side for side in sides if isinstance(side, Ours)]
    with (
        machine.probe(given.kernels) as probe,
        our_servers({side.server for side in ours}, files, given.kernels) as urls,
    ):
        for side in ours:
            clients[side] = Client(urls[side.server], extra=given.extra)
            warm_up(clients[side], side.models)
        for result in Comparison(given, files, clients).rows(rows, probe):
            results.add(given.results, result)
            note(results.line(result))
            measured.append(result)
    return measured


def main() -> int:
    given = parse()
    results.read(given.results)  # a bad file stops the run before it begins
    given.results.parent.mkdir(parents=True, exist_ok=True)
    try:
        measured = [] if given.show else compare(given)
    except BenchError as error:
        raise SystemExit(f"error: {error}") from None
    print(results.tables(results.read(given.results)))
    return int(any(result.verdict == "missed" for result in measured))


if __name__ == "__main__":
    sys.exit(main())
