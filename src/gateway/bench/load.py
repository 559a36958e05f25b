"""One run of a workload."""

import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.bench.client import Client
from gateway.bench.stream import Recording, Reply, read_reply
from gateway.bench.workloads import WARM_UP, Workload


@dataclass(frozen=True)
class Run:
    workload: Workload
    replies: list[Reply]
    seconds: float

    @property
    def output_rate(self) -> float:
        return sum(reply.new_tokens for reply in self.replies) / self.seconds

    @property
    def prompt_rate(self) -> float:
        return sum(reply.prompt_tokens for reply in self.replies) / self.seconds

    @property
    def rate(self) -> float:
        """The workload's figure."""
        return self.prompt_rate if self.workload.counts_prompts else self.output_rate

    @property
    def uneven(self) -> int:
        """How many replies were not of the length asked for."""
        return sum(reply.new_tokens != self.workload.new_tokens for reply in self.replies)


def measure(client: Client, models: Sequence[str], workload: Workload, seed: int | None = None) -> Run:
    """Requests take the models in turn. With no seed the prompts are new, so that no cache has them."""
    prompts = workload.prompts(random.Random(seed))
    bodies = [client.body(models[index % len(models)], prompt, workload) for index, prompt in enumerate(prompts)]
    waiting, lock = enumerate(bodies), threading.Lock()
    recordings: list[Recording] = [[] for _ in bodies]
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            with lock:
                job = next(waiting, None)
            if job is None:
                return
            try:
                recordings[job[0]] = client.send(job[1])
            except Exception as error:
                failures.append(error)

    # Daemons, unlike an executor's threads, let Ctrl-C end the command at once.
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(workload.clients, len(bodies)))]
    start = time.perf_counter()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    seconds = time.perf_counter() - start
    if failures:
        raise failures[0]
    return Run(workload, [read_reply(recording) for recording in recordings], seconds)


def warm_up(client: Client, models: Sequence[str]) -> None:
    """A server may load a model or an adapter at its first request."""
    for model in dict.fromkeys(models):
        measure(client, [model], WARM_UP)
