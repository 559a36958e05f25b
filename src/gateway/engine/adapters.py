"""Which adapters are in memory. A request waits here until its own is, and then keeps it there."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

from gateway.core.errors import LoadError, one_line
from gateway.core.generation import Event, GenerationRequest
from gateway.core.specs import AdapterSpec
from gateway.engine.runner import LoadedAdapter, Runner

StartLoad = Callable[[AdapterSpec], Future[LoadedAdapter]]


class AdapterPool:
    """Holds at most `slots` adapters and `memory` bytes. One more may be on its way in."""

    def __init__(self, runner: Runner, start_load: StartLoad, slots: int, memory: int) -> None:
        self._runner, self._start_load, self._slots, self._memory = runner, start_load, slots, memory
        self.resident: OrderedDict[str, int] = OrderedDict()  # the bytes of each; least recently used first
        self.waiting: dict[int, tuple[GenerationRequest, AdapterSpec]] = {}
        self._admitted: dict[int, str] = {}
        self._users: Counter[str] = Counter()
        self._incoming: tuple[str, AdapterSpec, Future[LoadedAdapter]] | None = None
        # While the incoming one has no room, this one takes no new request. Else steady traffic would keep it out.
        self._leaving: str | None = None
        self._changed = False

    @property
    def has_news(self) -> bool:
        return self._changed or bool(self._incoming and self._incoming[2].done() and not self._leaving)

    def add(self, request: GenerationRequest, spec: AdapterSpec) -> None:
        self.waiting[request.id], self._changed = (request, spec), True

    def remove(self, request_id: int) -> None:
        self._changed |= self.waiting.pop(request_id, None) is not None
        if digest := self._admitted.pop(request_id, None):
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
            if digest != self._leaving:
                self.resident.move_to_end(digest)
            self._changed = True

    def advance(self) -> tuple[list[GenerationRequest], list[Event]]:
        """The requests that can run now, and the last events of those whose adapter can't be loaded."""
        self._changed = False
        failed, ready = self._receive(), []
        for request, spec in list(self.waiting.values()):
            digest = request.adapter
            assert digest
            if digest in self.resident and digest != self._leaving:
                del self.waiting[request.id]
                self._admitted[request.id] = digest
                self._users[digest] += 1
                self.resident.move_to_end(digest)
                ready.append(request)
            elif not self._incoming:
                self._incoming = digest, spec, self._start_load(spec)
        return ready, failed

    def _receive(self) -> list[Event]:
        if not self._incoming or not self._incoming[2].done():
            return []
        digest, spec, future = self._incoming
        try:
            adapter = future.result()
            if self._make_room(adapter.nbytes):
                self._runner.install(digest, adapter)
                self.resident[digest], self._incoming = adapter.nbytes, None
            elif all(request.adapter != digest for request, _ in self.waiting.values()):
                self._incoming = self._leaving = None
        except Exception as error:
            self._incoming = None
            reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {one_line(error)}"
            failed = [request_id for request_id, (_, own) in self.waiting.items() if own == spec]
            return [
                Event(self.waiting.pop(each)[0].id, error=f"The adapter can't be loaded: {reason}") for each in failed
            ]
        return []

    def _make_room(self, size: int) -> bool:
        if size > self._memory:
            raise LoadError(
                f"it takes {size / 1e9:.3f} GB, and the pool of adapters has {self._memory / 1e9:.3f} GB. "
                "Raise --adapter-memory."
            )
        self._leaving = None
        while len(self.resident) >= self._slots or sum(self.resident.values()) + size > self._memory:
            idle = next((digest for digest in self.resident if digest not in self._users), None)
            if idle is None:
                self._leaving = next(iter(self.resident))
                return False
            del self.resident[idle]
            self._runner.uninstall(idle)
        return True
