"""Decoding under a JSON schema beside free decoding, over HTTP: `python benchmarks/constrained.py`.

Both sides get the same prompts and write the same number of tokens. Prompts are short and, after the first round,
cached, so that no prefill hides the grammar's cost. Each round has a new schema, so its compilation counts.
"""

import argparse
import http.client
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from servers import GATEWAY, cpu_name, note, serving

from gateway.bench.workloads import WORDS
from gateway.config.settings import DEFAULT_MODEL

TARGET = 0.9
CLIENTS = {"single": 1, "batch of 16": 16}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["buyer", "seller", "visitor"]},
        "motto": {"type": "string", "maxLength": 80},
        "likes": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "motto", "likes"],
    "additionalProperties": False,
}


def held_to_schema(round_number: int) -> dict[str, Any]:
    """The list is too long to end within the tokens."""
    schema = {"type": "array", "items": PERSON, "minItems": 100 + round_number}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}}


def rate(port: int, model: str, clients: int, tokens: int, more: dict[str, Any]) -> float:
    def complete(index: int) -> None:
        messages = [{"role": "user", "content": f"List the people at the {WORDS[index]} market, in JSON."}]
        body = {"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": True, "temperature": 0.7}
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        connection.request("POST", "/v1/chat/completions", json.dumps(body | more))
        reply = json.load(connection.getresponse())
        connection.close()
        if reply.get("usage", {}).get("completion_tokens") != tokens:
            raise RuntimeError(f"the request failed, or ended early: {reply}")

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(complete, range(clients)))
    return clients * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    print(f"{options.model} on {cpu_name()}; output tokens a second, medians of {options.rounds}\n")
    print(f"| Workload | Free | Under a schema | Ratio (the target is {TARGET:.0%}) |\n|---|---|---|---|")
    with serving([*GATEWAY, options.model], [options.model]) as server:
        rate(server.port, options.model, max(CLIENTS.values()), 2, held_to_schema(-1))  # the engine reads its tokens
        for offset, (name, clients) in enumerate(CLIENTS.items()):
            free: list[float] = []
            held: list[float] = []
            for number in range(options.rounds):
                sides = [(free, {}), (held, held_to_schema(offset * options.rounds + number))]
                for rates, more in reversed(sides) if number % 2 else sides:
                    rates.append(rate(server.port, options.model, clients, options.tokens, more))
                note(f"{name}: {free[-1]:.1f} free, {held[-1]:.1f} under a schema")
            usual, ours = statistics.median(free), statistics.median(held)
            print(f"| {name} | {usual:.1f} | {ours:.1f} | {ours / usual:.0%} |", flush=True)


if __name__ == "__main__":
    main()
