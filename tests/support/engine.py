"""A real engine in the test's own process."""

import dataclasses
import itertools

from gateway.backends.load import load
from gateway.core.generation import GenerationRequest, SamplingParams
from gateway.core.specs import AdapterSpec, BaseSpec, Hardware
from gateway.engine.engine import Engine


@dataclasses.dataclass
class Result:
    tokens: list = dataclasses.field(default_factory=list)
    logprobs: list = dataclasses.field(default_factory=list)  # of the prompt, if it is scored, and then the output
    cached_tokens: int = 0
    error: str | None = None


class LocalEngine:
    def __init__(self, base, adapters=(), kernels="auto", device="cpu", cache_bytes=256 << 20, **spec):
        self._digests = {adapter: f"digest{index}" for index, adapter in enumerate(adapters)}
        specs = [AdapterSpec(str(path), digest) for path, digest in self._digests.items()]
        base = BaseSpec(path=str(base), device=device, **spec)
        self.runner, self.info = load(base, specs, Hardware(kernels=kernels), lambda done, total: None)
        self._ids = itertools.count()
        self.allocate(cache_bytes)

    def allocate(self, cache_bytes):
        self._limits = self.runner.allocate(cache_bytes)
        self.restart()

    def restart(self, **limits):
        """With an empty prefix cache, and these limits lowered."""
        self.engine = Engine(self.runner, dataclasses.replace(self._limits, **limits))
        return self

    def request(self, prompt, adapter=None, **params):
        params = SamplingParams(**{"max_tokens": 12, "temperature": 0, "logprobs": 0} | params)
        return GenerationRequest(next(self._ids), prompt, params, adapter and self._digests[adapter])

    def run(self, *requests):
        results = {request.id: Result() for request in requests}
        for request in requests:
            self.engine.submit(request)
        while self.engine.busy:
            for event in self.engine.step():
                result = results[event.request]
                result.logprobs += [entry.chosen for entry in (*event.prompt_logprobs, event.logprobs) if entry]
                result.tokens += [] if event.token is None else [event.token]
                result.cached_tokens, result.error = result.cached_tokens or event.cached_tokens, event.error
        return list(results.values())

    def generate(self, prompt, adapter=None, **params):
        return self.run(self.request(prompt, adapter, **params))[0]

    def scored(self, prompt, adapter=None):
        """A prompt with its sampled continuation, and our logprobs for it: so both a prefill's and decodes'."""
        result = self.generate(prompt, adapter, score_prompt=True, temperature=1)
        assert result.error is None
        return prompt + result.tokens, result.logprobs
