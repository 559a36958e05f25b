"""The step: schedule, run, commit."""

import logging

from gateway.core.errors import one_line
from gateway.core.generation import Event, GenerationRequest
from gateway.engine.runner import Limits, Outcome, Runner
from gateway.engine.scheduler import Scheduler
from gateway.engine.sequence import Chunk

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.scheduler = Scheduler(limits, runner.release)
        self._runner = runner

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def submit(self, request: GenerationRequest) -> None:
        self.scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        self.scheduler.remove(request_id)

    def step(self) -> list[Event]:
        chunks = self.scheduler.schedule()
        outcomes = self._run(chunks) if chunks else []
        return [event for done in zip(chunks, outcomes, strict=True) if (event := self.scheduler.commit(*done))]

    def _run(self, chunks: list[Chunk]) -> list[Outcome]:
        try:
            return self._runner.run(chunks)
        except Exception as error:
            log.exception("a step failed")
            return [Outcome(error=f"The model failed: {one_line(error)}") for _ in chunks]
