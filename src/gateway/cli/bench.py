"""`gateway bench`: the workloads, against any OpenAI-compatible server."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from gateway.bench import report
from gateway.bench.client import KEY_VARIABLE, Client
from gateway.bench.load import measure, warm_up
from gateway.bench.stream import BenchError
from gateway.bench.workloads import WORKLOADS, Workload
from gateway.cli.flags import number


def count_up_to(most: int) -> Callable[[str], float]:
    return number(lambda text: int(text) if text.isdecimal() else 0, 1, most, f"a whole number from 1 to {most}")


def json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(fields := json.loads(text), dict):
            return fields
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"""must be a JSON object such as '{{"top_k": 40}}', not {text!r}""")


def _workload_names(text: str) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    if not WORKLOADS.keys() >= set(names):
        raise argparse.ArgumentTypeError(f"must be some of {','.join(WORKLOADS)}, not {text!r}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the server, with or without /v1")
    add("models", nargs="+", metavar="MODEL", help="requests take these in turn, so adapters make a mixed batch")
    everything = ",".join(WORKLOADS)
    add("--workloads", type=_workload_names, default=everything, metavar="NAMES", help=f"which to run ({everything})")
    add("--runs", type=count_up_to(1000), default=1, metavar="N", help="of each workload; rates are medians (1)")
    add("--clients", type=count_up_to(1000), metavar="N", help="in place of each workload's own number")
    add("--extra", type=json_object, metavar="JSON", help="fields for every request; null leaves one out")
    add("--key-variable", metavar="NAME", help=f"the environment variable with the API key ({KEY_VARIABLE})")
    add("--timeout", type=count_up_to(86400), default=600, metavar="SECONDS", help="the longest silence (600)")
    add("--json", action="store_true", help="print JSON, not a table")


def run(arguments: argparse.Namespace) -> int:
    try:
        _bench(arguments)
    except BenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _key(variable: str | None) -> str | None:
    key = os.environ.get(variable or KEY_VARIABLE, "").strip()
    if variable and not key:  # not repeated, for it may be the key itself
        raise BenchError("the variable that --key-variable names is not set. Give its name, not the key.")
    return key or None


def _with_clients(workload: Workload, clients: int | None) -> Workload:
    """Each client keeps its number of requests."""
    if clients is None:
        return workload
    return dataclasses.replace(workload, clients=clients, requests=clients * workload.requests // workload.clients)


def _bench(given: argparse.Namespace) -> None:
    client = Client(given.url, _key(given.key_variable), given.extra, given.timeout)
    warm_up(client, given.models)
    if not given.json:
        print(report.heading(), flush=True)
    results = []
    for name in given.workloads:
        workload = _with_clients(WORKLOADS[name], given.clients)
        summary = report.summarize(name, [measure(client, given.models, workload) for _ in range(given.runs)])
        results.append(dataclasses.asdict(summary))
        if not given.json:
            print(report.row(summary), flush=True)
        if summary.uneven_replies:
            print(
                f"warning: in {name}, {summary.uneven_replies} of {summary.requests} replies did not have the "
                f"{workload.new_tokens} tokens asked for, so its rates can't be compared with another server's.",
                file=sys.stderr,
            )
    if given.json:
        print(json.dumps({"url": client.url, "models": given.models, "results": results}, indent=2))
