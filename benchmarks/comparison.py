"""How versus_peer.py measures a row: alternating runs on the same prompts, beside the hardware's limit."""

import argparse
import random
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import machine
import results
from assets import Assets
from limits import Cost, Machine
from matchups import ROWS, SPECULATING, TARGET_WITHOUT_BF16, Ours, Peer, Row, Side, rivals
from rewriting import REWRITING
from servers import cpu_level, cpu_name, note
from tokenizers import Tokenizer

from gateway.bench.client import Client
from gateway.bench.load import Run, measure, warm_up
from gateway.bench.stream import BenchError
from gateway.bench.workloads import BATCH, PREFILL, SINGLE, WORDS, WORKLOADS, Workload

LOADS = WORKLOADS | {"rewriting": REWRITING}
_PREFILL_TRIAL = replace(PREFILL, requests=1, words=250)
_TRIALS = {
    "single": replace(SINGLE, requests=1, words=2, new_tokens=24),
    "batch": replace(BATCH, words=4, new_tokens=12),
    "prefill": _PREFILL_TRIAL,
    "shared": _PREFILL_TRIAL,
}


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
