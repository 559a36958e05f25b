"""The workloads, sent to any OpenAI-compatible server on loopback."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

# Each is one token for most tokenizers.
NOUNS = [
    *("apple", "boat", "cloud", "door", "eagle", "fire", "glass", "hill", "ink", "jacket", "king", "lamp", "moon"),
    *("night", "oak", "paper", "queen", "road", "salt", "table", "uncle", "voice", "wheel", "yard", "bread", "clock"),
]


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    words: int
    new_tokens: int
    shared_words: int = 0  # before each prompt's own


SINGLE = Workload(clients=1, requests=3, words=24, new_tokens=96)
BATCH = Workload(clients=16, requests=16, words=64, new_tokens=64)  # about 104 prompt tokens each
PREFILL = Workload(clients=1, requests=3, words=1000, new_tokens=1)
SHARED = Workload(clients=4, requests=12, words=16, new_tokens=16, shared_words=1000)
WARM_UP = Workload(clients=1, requests=1, words=24, new_tokens=8)


def output_rate(port: int, models: list[str], workload: Workload) -> float:
    """Output tokens a second, prefills included. Requests take the models in turn, and every prompt is new."""
    shared = random.choices(NOUNS, k=workload.shared_words)

    def complete(index: int) -> int:
        words = " ".join(shared + random.choices(NOUNS, k=workload.words))
        body = {
            "model": models[index % len(models)],
            "messages": [{"role": "user", "content": f"{words}\nTell a long tale that uses all of these."}],
            "max_tokens": workload.new_tokens,
            "min_tokens": workload.new_tokens,  # so that both sides do the same work
            "temperature": 0.7,
            "top_p": 0.9,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3600)
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"content-type": "application/json"})
        lines = connection.getresponse().read().splitlines()
        connection.close()
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        if not chunks or "usage" not in chunks[-1]:
            raise RuntimeError(f"the request failed: {lines[-3:]}")
        return int(chunks[-1]["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as pool:
        tokens = sum(pool.map(complete, range(workload.requests)))
    return tokens / (time.perf_counter() - start)
