"""The workload that speculation is for: most of the reply is in the prompt."""

import random
from dataclasses import dataclass

from gateway.bench.workloads import Workload

_NAMES = ("Anna", "Maria", "Laura", "Helen", "Clara", "Julia", "Sarah", "Emma", "Alice", "Nina", "Ruth", "Grace")
_TEXT = (
    "{name} opened the bakery at five, as she had every morning for eleven years. The ovens took an hour to warm, so "
    "she weighed the flour, fed the starter and wrote the day's list on the slate by the door. Her first customer was "
    "always the ferry captain, who bought two rolls and complained about the tide. By eight the queue reached the "
    "corner, and {name} no longer had time to look up. A delivery of butter came late, a tray of buns burned, and a "
    "child paid for a loaf entirely in small coins. In the afternoon she counted what was left, packed it for the "
    "school across the square, and swept the floor twice. Then she locked up, walked home along the water, and "
    "fell asleep before the evening news had finished."
)


@dataclass(frozen=True)
class Rewriting(Workload):
    def prompts(self, rng: random.Random) -> list[str]:
        """The number comes first, so that no cache holds the text."""
        return [
            f"Text {rng.randrange(10**6)}:\n{_TEXT.format(name=old)}\n\n"
            f"Write this text again, word for word, but change the name {old} to {new}."
            for old, new in (rng.sample(_NAMES, 2) for _ in range(self.requests))
        ]


REWRITING = Rewriting(clients=1, requests=2, words=0, new_tokens=144, temperature=0)  # a little short of the text
