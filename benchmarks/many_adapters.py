"""A thousand adapters on disk, over HTTP, on this machine's CPU. Run nothing else meanwhile.

    .venv/bin/python benchmarks/many_adapters.py [--model MODEL] [--rounds 4]

Writes about 3 GB to a temporary directory, and deletes it. Prints a Markdown table; exits with 1 if a target is missed.
"""

import argparse
import dataclasses
import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from servers import GATEWAY, Server, cpu_name, note, serving
from transformers import AutoConfig

from gateway.bench.workloads import BATCH
from gateway.config.settings import DEFAULT_MODEL

NAMES = [f"adapter{index:04}" for index in range(1000)]
RANK, POOL_GB = 16, 0.2


def save_adapters(model: str, folder: Path, names: list[str] = NAMES) -> None:
    config = AutoConfig.from_pretrained(model)
    hidden = config.hidden_size
    outputs = {"q_proj": hidden, "v_proj": hidden * config.num_key_value_heads // config.num_attention_heads}
    shapes = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{factor}.weight": shape
        for layer in range(config.num_hidden_layers)
        for module, size in outputs.items()
        for factor, shape in (("A", (RANK, hidden)), ("B", (size, RANK)))
    }
    lora = LoraConfig(r=RANK, target_modules=list(outputs), task_type="CAUSAL_LM", base_model_name_or_path=model)
    for name in names:
        lora.save_pretrained(folder / name)
        tensors = {key: (torch.randn(shape) / 50).bfloat16() for key, shape in shapes.items()}
        save_file(tensors, folder / name / "adapter_model.safetensors")
    os.sync()


def seconds_to_start(directory: Path) -> float:
    start = time.perf_counter()
    with serving([*GATEWAY, "--adapters", str(directory)], []):
        return time.perf_counter() - start


def seconds_to_first_token(server: Server, name: str, tokens: int = 8) -> float:
    """The prompt is shorter than a page, so the prefix cache neither helps nor grows."""
    body = {"model": name, "prompt": random.choices(range(1000, 2000), k=tokens), "max_tokens": 1}
    start = time.perf_counter()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"{server.url}/v1/completions", json.dumps(body).encode()).read()
    return time.perf_counter() - start


def cold_cost(server: Server, folder: Path) -> float:
    """Of an adapter that the server has never read, and that is not in the system's file cache."""
    with (folder / "adapter_model.safetensors").open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds_to_first_token(server, folder.name) - seconds_to_first_token(server, folder.name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=4, help="of 64 requests for each side")
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        many, one = Path(temporary, "many"), Path(temporary, "one")
        save_adapters(given.model, many)
        one.mkdir()
        (one / NAMES[0]).symlink_to(many / NAMES[0])
        seconds_to_start(one)  # downloads, and fills the file cache
        starts = [[seconds_to_start(directory) for directory in (one, many)] for _ in range(7)]
        few_start, many_start = map(statistics.median, zip(*starts, strict=True))
        note(f"started in {starts}")

        with serving([*GATEWAY, "--adapters", str(many), "--adapter-memory", str(POOL_GB)], NAMES[:1]) as server:
            before = server.resident_bytes()
            colds = [cold_cost(server, many / name) for name in NAMES[-21:]]
            note(f"cold, in ms: {[round(1000 * cold) for cold in colds]}")
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda name: seconds_to_first_token(server, name, tokens=1), NAMES))
            grown = server.resident_bytes() - before
            note(f"grew by {grown / 1e9:.3f} GB")

            workload, rates = dataclasses.replace(BATCH, requests=64), []
            for _ in range(given.rounds):
                sides = NAMES[:8], random.choices(NAMES, k=workload.requests)
                rates.append([server.output_rate(names, workload) for names in sides])
                note(" against ".join(f"{rate:.1f}" for rate in rates[-1]))
            few_rate, many_rate = map(statistics.harmonic_mean, zip(*rates, strict=True))

    cold, later, kept = statistics.median(colds), many_start - few_start, many_rate / few_rate
    print(f"{given.model} on {cpu_name()}, {torch.get_num_threads()} threads\n")
    print("| Measure | Figure | Target |\n|---|---|---|")
    print(f"| Start, with 1,000 adapters and with one | {many_start:.1f} s, {few_start:.1f} s | within 2 s |")
    print(f"| Memory added by using all 1,000 | {grown / 1e9:.2f} GB | the pool's {POOL_GB} GB |")
    print(f"| Added to the first token by a cold adapter | {1000 * cold:.0f} ms | 100 ms |")
    print(f"| Tokens/s over all 1,000 and over 8 | {many_rate:.1f}, {few_rate:.1f}: {kept:.0%} | 70% |")
    return 0 if later <= 2 and grown <= POOL_GB * 1e9 and cold < 0.1 and kept >= 0.7 else 1


if __name__ == "__main__":
    sys.exit(main())
