"""The front process's handle on one engine: the only seam between the two."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable

from gateway.core import channel
from gateway.core.errors import EngineStopped, LoadError
from gateway.core.generation import Event, GenerationRequest
from gateway.core.specs import AdapterSpec, BaseSpec, Hardware

log = logging.getLogger(__name__)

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
        self._ids = itertools.count()
        self._relay: asyncio.Task[None] | None = None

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

    async def load(
        self, base: BaseSpec, adapters: list[AdapterSpec], hardware: Hardware, on_progress: Callable[[int, int], None]
    ) -> channel.Loaded:
        self._send(channel.Load(base, adapters, hardware))
        while isinstance(report := await self._receive(), channel.Progress):
            on_progress(report.done, report.total)
        if not isinstance(report, channel.Loaded):
            raise await self._failure(report)
        return report

    async def allocate(self, cache_bytes: int) -> channel.Ready:
        self._send(channel.Allocate(cache_bytes))
        if not isinstance(report := await self._receive(), channel.Ready):
            raise await self._failure(report)
        self._relay = asyncio.create_task(self._relay_events())
        return report

    def new_id(self) -> int:
        return next(self._ids)

    def check_running(self) -> None:
        if self.stopped:
            raise EngineStopped(self.stopped)

    def submit(self, requests: list[GenerationRequest], listener: Listener) -> None:
        self.check_running()
        self._listeners.update(dict.fromkeys((request.id for request in requests), listener))
        self._send(channel.Submit(requests))

    def cancel(self, ids: Iterable[int]) -> None:
        """Does nothing for a request that has ended."""
        if live := [request_id for request_id in ids if self._listeners.pop(request_id, None)]:
            self._send(channel.Cancel(live))

    async def close(self) -> None:
        self._stop("The server is shutting down.")
        self._writer.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()

    def _send(self, command: channel.Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(channel.frame(command))

    async def _receive(self) -> channel.Report | None:
        """None once the process has ended."""
        try:
            while True:
                (size,) = channel.LENGTH.unpack(await self._reader.readexactly(channel.LENGTH.size))
                report = channel.reports.decode(await self._reader.readexactly(size))
                if not isinstance(report, channel.Log):
                    return report
                log.log(report.level, "%s: %s", self.name, report.text)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def _relay_events(self) -> None:
        while isinstance(report := await self._receive(), channel.Step):
            for event in report.events:
                listener = (
                    self._listeners.pop(event.request, None) if event.is_last else self._listeners.get(event.request)
                )
                if listener:
                    listener(event)
        if not self.stopped:
            self._stop(f"The engine of {self.name} has stopped. Restart the server.")
            log.error("%s: %s", self.name, await self._how_it_ended())

    def _stop(self, reason: str) -> None:
        self.stopped = reason
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(EngineStopped(reason))

    async def _failure(self, report: channel.Report | None) -> LoadError:
        reason = report.reason if isinstance(report, channel.Failed) else await self._how_it_ended()
        return LoadError(f"can't load {self.name}: {reason}")

    async def _how_it_ended(self) -> str:
        code = await self._process.wait()
        if code == -signal.SIGKILL:
            return "its process was killed, most likely for lack of memory. Free some, or use --quantize nf4."
        return f"its process ended with {signal.strsignal(-code) if code < 0 else f'status {code}'}."
