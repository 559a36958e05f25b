"""Many clients on loopback, with a tiny random model and one engine thread. Run nothing else meanwhile.

    .venv/bin/python -m benchmarks.soak [--requests 10000] [--clients 256]

A fifth of the clients leave early, and adapters are swapped throughout. Exits with 1 if a line of its table fails.
"""

import argparse
import asyncio
import http.client
import itertools
import json
import multiprocessing
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import uvloop

from tests.support.keys import bearer, create_key
from tests.support.server import serving

NAMES, KEYS, VERSIONS = [f"tuned{index}" for index in range(8)], [f"team{index}" for index in range(4)], 12
TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")
GAUGES = ("vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc")
HANGS_AFTER = 120  # seconds


def make_models(root: Path) -> None:
    import transformers

    from tests.support.models import Zoo

    transformers.logging.disable_progress_bar()
    zoo = Zoo(root / "zoo")
    base = zoo.model("llama")
    for version in range(VERSIONS):
        shutil.move(zoo.adapter(base, seed=version), root / f"version{version}")


def probe_health(port: int, stop, results) -> None:
    """In a process of its own, so that the clients' event loop adds nothing to the figure."""
    connection, seconds = http.client.HTTPConnection("127.0.0.1", port), []
    results.put("ready")
    while not stop.wait(0.02):
        start = time.perf_counter()
        connection.request("GET", "/health")
        reply = connection.getresponse()
        reply.read()
        seconds.append(time.perf_counter() - start if reply.status == 200 else float("inf"))
    results.put(seconds)


class Soak:
    def __init__(self, server, root: Path, secrets: dict[str, str], requests: int) -> None:
        self.server, self.root, self.secrets, self.requests = server, root, secrets, requests
        self.endings: Counter[str] = Counter()
        self.told: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by key
        self.answered: set[str] = set()  # request ids
        self.memory: list[int] = []  # after each hundredth of the requests
        self._indexes = iter(range(requests))

    async def run(self, clients: int) -> None:
        swapping = asyncio.create_task(self._swap())
        await asyncio.gather(*(self._client() for _ in range(clients)))
        swapping.cancel()

    async def _swap(self) -> None:
        chance = random.Random(0)
        for name in itertools.cycle(NAMES):
            put_adapter(self.root, name, chance.randrange(VERSIONS))
            await asyncio.sleep(0.25)

    async def _client(self) -> None:
        for index in self._indexes:
            try:
                async with asyncio.timeout(HANGS_AFTER):
                    self.endings[await self._request(random.Random(index), leaves=index % 5 == 0)] += 1
            except TimeoutError:
                self.endings["hung"] += 1
            if index % (self.requests // 100) == 0:
                processes = psutil.Process(self.server.process.pid), *self.server.engines
                self.memory.append(sum(process.memory_info().rss for process in processes))

    async def _request(self, chance: random.Random, leaves: bool) -> str:
        key, streams = chance.choice(KEYS), chance.random() < 0.7
        text = "A shared beginning. " * chance.randrange(4) + chance.randbytes(chance.randrange(4, 40)).hex()
        route, prompt = chance.choice(
            [("completions", {"prompt": text}), ("chat/completions", {"messages": [{"role": "user", "content": text}]})]
        )
        fields = {"model": chance.choice([*NAMES, "llama"]), "max_tokens": chance.randrange(8, 64), "ignore_eos": True}
        fields |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        body = json.dumps(fields | prompt | {"n": chance.choice([1, 1, 1, 2])})
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.http.base_url.port)
        try:
            writer.write(
                f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.secrets[key]}\r\n"
                f"Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            if leaves:  # in mid-stream, or while it waits
                await (reader.readuntil(b"data: ") if streams and chance.random() < 0.7 else asyncio.sleep(0))
                await asyncio.sleep(chance.random() / 5)
                return "left"
            reply = (await reader.read()).decode()
        finally:
            writer.close()
        if not reply.startswith("HTTP/1.1 200") or '{"error"' in reply:
            print(reply[-300:], file=sys.stderr)
            return "error"
        self.answered.add(re.search(r"x-request-id: (\w+)", reply)[1])
        self.told[key].update({name: int(re.findall(rf'"{name}":(\d+)', reply)[-1]) for name in TOKENS}, requests=1)
        return "answered"


def put_adapter(root: Path, name: str, version: int) -> None:
    (root / "next").write_text(f'adapter = "../version{version}"')
    (root / "next").replace(root / "adapters" / f"{name}.toml")


def verdicts(soak: Soak, health: list[float], seconds: float) -> list[tuple[str, str, bool]]:
    server, endings = soak.server, soak.endings
    time.sleep(2)
    lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    unheard = [line for line in lines if "outcome" in line and line["id"] not in soak.answered]
    expected, ledger = defaultdict(Counter, {key: own.copy() for key, own in soak.told.items()}), defaultdict(Counter)
    for line in unheard:
        expected[line["key"]].update({name: line[name] for name in TOKENS}, requests=1)
    for row in (rows := server.http.get("/v1/usage").json()["data"]):
        ledger[row["key"]].update({name: row[name] for name in ("requests", *TOKENS)})
    cancelled, failed = (sum(row[name] for row in rows) for name in ("cancelled", "failed"))
    metrics = server.http.get("/metrics").text
    gauges = [float(re.search(rf"^{name}{{.*}} (\S+)", metrics, re.MULTILINE)[1]) for name in GAUGES]
    warm, last = (statistics.median(soak.memory[part]) / 1e6 for part in (slice(25, 35), slice(-10, None)))
    slow = statistics.quantiles(health, n=100)[-1] * 1000
    swaps = sum(": lora on" in line["message"] for line in lines) - len(NAMES)
    tokens = sum(row["completion_tokens"] for row in rows)
    return [
        (
            "Requests",
            f"{', '.join(f'{endings[name]} {name}' for name in ('answered', 'left', 'error', 'hung'))}, "
            f"in {seconds:.0f} s, with {swaps} adapters swapped",
            endings["answered"] + endings["left"] == soak.requests and swaps > 0,
        ),
        ("Afterwards", "{:g} waiting, {:g} running, {:g} of the pages held".format(*gauges), not any(gauges)),
        (
            "Ledger",
            f"{tokens} output tokens; by key, it {'equals' if ledger == expected else 'differs from'} what clients "
            f"were told plus the log's {len(unheard)} whose client left ({cancelled} cancelled, {failed} failed)",
            ledger == expected and len(unheard) <= endings["left"] and not failed,
        ),
        (
            "Memory of both processes",
            f"{warm:.0f} MB after 30% of the requests, {last:.0f} MB at the end",
            last < 1.02 * warm,
        ),
        ("`/health`", f"{slow:.0f} ms at the 99th percentile of {len(health)}", slow < 100),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=256)
    given, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        (root := Path(folder)).joinpath("adapters").mkdir()
        (making := spawn.Process(target=make_models, args=(root,))).start()
        making.join()
        for version, name in enumerate(NAMES):
            put_adapter(root, name, version)
        secrets = {name: create_key(root / "state", name) for name in KEYS}
        # A cache of a few megabytes fills during the warm-up, and makes sequences preempt each other.
        flags = "--threads", 1, "--memory-fraction", 0.0005, "--log-format", "json", "--state", root / "state"
        with serving("--adapters", root / "adapters", *flags, GATEWAY_API_KEY="admin") as server:
            server.http.headers.update(bearer("admin"))
            stop, results = spawn.Event(), spawn.Queue()
            spawn.Process(target=probe_health, args=(server.http.base_url.port, stop, results), daemon=True).start()
            results.get()
            soak, start = Soak(server, root, secrets, given.requests), time.perf_counter()
            uvloop.run(soak.run(given.clients))
            seconds = time.perf_counter() - start
            stop.set()
            rows = verdicts(soak, results.get(), seconds)
    print("| Measure | Figure | Holds |\n|---|---|---|")
    print("\n".join(f"| {measure} | {figure} | {'yes' if holds else 'NO'} |" for measure, figure, holds in rows))
    return not all(holds for _, _, holds in rows)


if __name__ == "__main__":
    sys.exit(main())
