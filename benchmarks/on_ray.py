"""What Ray Serve costs and gives, on this machine's CPU. It needs the `ray` extra. Run nothing else meanwhile.

    .venv/bin/python benchmarks/on_ray.py [--only overhead replicas adapters front] [--runs 3]

Every engine has one thread. Prints a Markdown table, and exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from machine import cores
from many_adapters import save_adapters
from prometheus_client.parser import text_string_to_metric_families
from servers import GATEWAY, Row, Server, cpu_name, note, print_verdicts, serving
from transformers import AutoTokenizer

from gateway.bench.client import Client
from gateway.bench.load import measure
from gateway.bench.workloads import BATCH, Workload
from gateway.cli.bench import count_up_to
from gateway.config.settings import DEFAULT_MODEL

ADAPTERS, SLOTS = [f"adapter{index}" for index in range(32)], 16  # so neither replica has a slot to spare
SEQUENCES, MISSES = "gateway_engine_sequences_total", "gateway_engine_adapter_misses_total"


@contextmanager
def server_with(model: str, replicas: int | None, *flags: str, **variables: str) -> Iterator[Server]:
    """With no `replicas`, without Ray."""
    with tempfile.TemporaryDirectory() as folder:
        reference = str(Path(model).resolve()) if Path(model).is_dir() else model
        scale = f"[scale]\nreplicas = {replicas}\ncpus = 0.25" if replicas else ""
        (manifest := Path(folder, "base.toml")).write_text(f"model = {json.dumps(reference)}\n{scale}")
        command = [*GATEWAY, str(manifest), "--threads", "1", *flags, *(["--ray"] if replicas else [])]
        with serving(command, ["base"], **variables) as server:
            yield server
        psutil.wait_procs(psutil.Process().children(recursive=True), 60)


def sleeping(model: str, sequences: int, seconds: float) -> dict[str, str]:
    word = AutoTokenizer.from_pretrained(model).encode(" river", add_special_tokens=False)[-1]
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent / "sleeping"), os.getenv("PYTHONPATH")]))
    return {"PYTHONPATH": path, "SLEEPING_RUNNER": f"{sequences} {seconds} {word}"}


def counts(server: Server, name: str) -> list[float]:
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/metrics").read().decode()
    return [own.value for family in text_string_to_metric_families(text) for own in family.samples if own.name == name]


def overhead(model: str, runs: int) -> Iterator[Row]:
    """Each side has the machine to itself, and they take turns."""
    rounds = []
    for _ in range(runs):
        rates = []
        for replicas in (None, 1):
            with server_with(model, replicas) as server:
                server.output_rate(["base"], replace(BATCH, new_tokens=4))
                rates.append(server.output_rate(["base"], BATCH))
        note(f"local {rates[0]:.1f}, through Ray {rates[1]:.1f}")
        rounds.append(rates)
    local, on_ray = map(median, zip(*rounds, strict=True))
    figure = f"{on_ray / local:.0%} ({on_ray:.0f} of {local:.0f} tokens/s)"
    yield "Batch through Ray, of the local one", figure, "85%", on_ray / local >= 0.85


def replicas(model: str, runs: int) -> Iterator[Row]:
    """A replica has 16 places. With 64 clients only one replica has a queue, which hides the time between requests."""
    loads, rates = [Workload(clients=each, requests=3 * each, words=24, new_tokens=64) for each in (64, 128)], []
    for count in (1, 4):
        with server_with(model, count, **sleeping(model, 16, 0.025)) as server:
            rounds = [[round(server.output_rate(["base"], load)) for _ in range(runs)] for load in loads]
            note(f"{count}: {rounds} tokens/s; sequences {counts(server, SEQUENCES)}")
        rates.append(list(map(median, rounds)))
    for load, one, four in zip(loads, *rates, strict=True):
        figure = f"{four / one:.2f}x ({four:.0f} and {one:.0f} tokens/s)"
        yield f"4 replicas beside 1, {load.clients} clients (a sleeping runner)", figure, "3.5x", four / one >= 3.5


def adapters(model: str, runs: int) -> Iterator[Row]:
    """By the engines' own counts, since the start: each adapter's first request is a miss."""
    load, shares = Workload(clients=16, requests=480, words=4, new_tokens=4), []
    with tempfile.TemporaryDirectory() as folder:
        save_adapters(model, Path(folder), ADAPTERS)
        for run in range(runs):
            with server_with(model, 2, "--adapters", folder, "--adapter-slots", str(SLOTS)) as server:
                measure(Client(server.url), random.Random(run).choices(ADAPTERS, k=load.requests), load)
                shares.append(1 - sum(counts(server, MISSES)) / load.requests)
                note(f"{shares[-1]:.1%} found their adapter; sequences {counts(server, SEQUENCES)}")
    yield "Requests that find their adapter loaded", f"{median(shares):.0%}", "80%", median(shares) >= 0.8


def front(model: str, runs: int) -> Iterator[Row]:
    """The engines would give more than the front process can take. It shares the cores with them and the clients."""
    streams = Workload(clients=256, requests=256, words=24, new_tokens=400)
    short = Workload(clients=16, requests=1000, words=24, new_tokens=1)
    for label, count, seconds, load, unit in (
        ("Tokens/s of 256 streams, each at 40 a second", 4, 0.025, streams, "tokens"),
        ("Tokens/s of 256 streams, each at 200 a second", 4, 0.005, streams, "tokens"),
        ("One-token requests a second", 4, 0.001, short, "requests"),
        ("The same without Ray", None, 0.001, short, "requests"),
    ):
        with server_with(model, count, **sleeping(model, 128, seconds)) as server:
            process, rounds = psutil.Process(server.pid), []
            for _ in range(runs):
                before = sum(process.cpu_times()[:2])
                run = measure(Client(server.url), ["base"], load)
                rounds.append((run.output_rate, (sum(process.cpu_times()[:2]) - before) / run.seconds))
                note(f"{run.output_rate:.0f} {unit}/s on {rounds[-1][1]:.2f} cores")
        rate, busy = map(median, zip(*rounds, strict=True))
        yield f"{label} (a sleeping runner)", f"{rate:,.0f}, with the front on {busy:.2f} cores", "", True


PARTS = {part.__name__: part for part in (overhead, replicas, adapters, front)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=count_up_to(100), default=3)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama: a hub id or a folder")
    given = parser.parse_args()
    print(f"{given.model} on {cores()} cores of {cpu_name()}, median of {given.runs}\n")
    return print_verdicts(row for name in given.only for row in PARTS[name](given.model, given.runs))


if __name__ == "__main__":
    sys.exit(main())
