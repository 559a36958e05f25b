"""Us beside llama.cpp, and beside ourselves, over HTTP on this machine's CPU. Run nothing else meanwhile.

    .venv/bin/python benchmarks/versus_peer.py --peer-16 f16=URL --peer-16 bf16=URL --peer-4 URL --peer-lora URL

Adds each row to a JSON file, and prints that file as Markdown. Exits with 1 if a row of this run misses its target.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import assets
import machine
import results
from assets import Assets
from comparison import Comparison
from matchups import ROWS, Ours, Peer, Side, chosen_rows, rivals
from servers import GATEWAY, note, starting

from gateway.bench.client import Client
from gateway.bench.load import warm_up
from gateway.bench.stream import BenchError
from gateway.cli.bench import count_up_to, json_object

PEER_SAMPLING = {"top_k": 40, "min_p": 0.05}  # llama.cpp's defaults; without them it sorts the whole vocabulary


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
