"""The front process's handle on one engine: the only seam between the two."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from gateway.core import channel
from gateway.core.errors import EngineStopped, GenerationFailed, LoadError
from gateway.core.generation import Event, GenerationRequest, Vocabularies, Vocabulary
from gateway.core.specs import AdapterInfo, AdapterSpec, BaseSpec, EmbedderInfo, EngineStatus, Hardware

log = logging.getLogger(__name__)

R = TypeVar("R", bound=channel.Report)
Listener = Callable[[Event | EngineStopped], None]

# After a step, OpenMP's threads spin for the next. By default they do so for milliseconds, on cores that the front
# process and other engines need.
_ENVIRONMENT = {"GOMP_SPINCOUNT": "3000"}


class EngineProcess:
    """Use it in this order: spawn, load, allocate, then submit and cancel, and close."""

    def __init__(
        self, name: str, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.name = name
        self.stopped: str | None = None  # why, once it has
        self._process, self._reader, self._writer = process, reader, writer
        self._listeners: dict[int, Listener] = {}
        self._vocabularies = Vocabularies()  # those that it has been sent
        self._ids = itertools.count()
        self._replies: deque[asyncio.Future[channel.Report | None]] = deque()  # in the order of the questions
        self._on_progress: Callable[[int, int], None] = lambda done, total: None
        self._relay = asyncio.create_task(self._relay_reports())

    @classmethod
    async def spawn(cls, name: str) -> "EngineProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gateway.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_ENVIRONMENT | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the front process, which then ends this one
            )
        return cls(name, process, *await asyncio.open_connection(sock=ours))

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    @property
    def idle(self) -> bool:
        return not self._listeners and not self._replies

    async def load(self, base: BaseSpec, hardware: Hardware, on_progress: Callable[[int, int], None]) -> channel.Loaded:
        self._on_progress = on_progress
        return await self._ask(channel.Load(base, hardware), channel.Loaded)

    async def allocate(self, cache_bytes: int, adapter_bytes: int) -> channel.Ready:
        return await self._ask(channel.Allocate(cache_bytes, adapter_bytes), channel.Ready)

    async def inspect(self, adapters: list[AdapterSpec]) -> list[AdapterInfo | str]:
        """For each, what it holds, or why it can't be served. Any time after `load`."""
        return (await self._ask(channel.Inspect(adapters), channel.Inspected)).adapters

    async def score(self, order: channel.Score) -> channel.Scored:
        """In place of `load`."""
        return await self._ask(order, channel.Scored)

    async def load_embedder(self, base: BaseSpec, hardware: Hardware) -> EmbedderInfo:
        """In place of `load`."""
        return (await self._ask(channel.LoadEmbedder(base, hardware), channel.EmbedderLoaded)).info

    async def embed(self, order: channel.Embed) -> channel.Embedded:
        self.check_running()
        report = await self._exchange(order)
        if isinstance(report, channel.Embedded):
            return report
        self.check_running()
        raise GenerationFailed(report.reason if isinstance(report, channel.Failed) else "The model failed.")

    def statuses(self) -> list[EngineStatus]:
        return [EngineStatus(running=len(self._listeners))]

    def new_id(self) -> int:
        return next(self._ids)

    def check_running(self) -> None:
        if self.stopped:
            raise EngineStopped(self.stopped)

    def submit(
        self,
        requests: list[GenerationRequest],
        adapter: AdapterSpec | None,
        listener: Listener,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.check_running()
        self._listeners.update(dict.fromkeys((request.id for request in requests), listener))
        if vocabulary and vocabulary.digest in self._vocabularies:
            vocabulary = None
        elif vocabulary:
            self._vocabularies.add(vocabulary)
        self._send(channel.Submit(requests, adapter, vocabulary))

    def cancel(self, ids: Iterable[int]) -> None:
        """Does nothing for a request that has ended."""
        if live := [request_id for request_id in ids if self._listeners.pop(request_id, None)]:
            self._send(channel.Cancel(live))

    def kill(self) -> None:
        self._stop("The server is shutting down.")
        self._writer.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.kill()
        await self._process.wait()

    async def _exchange(self, command: channel.Command) -> channel.Report | None:
        if self._relay.done():
            return None
        reply: asyncio.Future[channel.Report | None] = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        self._send(command)
        return await reply

    async def _ask(self, command: channel.Command, kind: type[R]) -> R:
        report = await self._exchange(command)
        if isinstance(report, kind):
            return report
        reason = report.reason if isinstance(report, channel.Failed) else await self._how_it_ended()
        raise LoadError(f"can't load {self.name}: {reason}")

    def _send(self, command: channel.Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(channel.frame(command))

    async def _receive(self) -> channel.Report | None:
        """None once the process has ended."""
        try:
            (size,) = channel.LENGTH.unpack(await self._reader.readexactly(channel.LENGTH.size))
            return channel.reports.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def _relay_reports(self) -> None:
        served = False
        while report := await self._receive():
            match report:
                case channel.Step(events):
                    self._deliver(events)
                case channel.Log(level, text):
                    log.log(level, "%s: %s", self.name, text)
                case channel.Progress(done, total):
                    self._on_progress(done, total)
                case _:
                    served |= isinstance(report, channel.Ready | channel.EmbedderLoaded)
                    self._reply(report)
        if served and not self.stopped:
            self._stop(f"The engine of {self.name} has stopped. Restart the server.")
            log.error("%s: %s", self.name, await self._how_it_ended())
        while self._replies:
            self._reply(None)

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if listener := self._listeners.get(event.request):
                if event.is_last:
                    del self._listeners[event.request]
                listener(event)

    def _reply(self, report: channel.Report | None) -> None:
        if self._replies and not (reply := self._replies.popleft()).cancelled():
            reply.set_result(report)

    def _stop(self, reason: str) -> None:
        self.stopped = reason
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(EngineStopped(reason))

    async def _how_it_ended(self) -> str:
        code = await self._process.wait()
        if code == -signal.SIGKILL:
            return "its process was killed, most likely for lack of memory. Free some, or use --quantize nf4."
        return f"its process ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}."
