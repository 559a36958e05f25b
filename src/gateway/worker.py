"""An engine's process: `python -m gateway.worker FD`, where FD is its end of a socket to the front process."""

import gc
import logging
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.core import channel
from gateway.core.errors import LoadError, one_line

if TYPE_CHECKING:
    from gateway.engine.engine import Engine

log = logging.getLogger("gateway.worker")


class Link(logging.Handler):
    """The connection to the front process, which also prints this one's log."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.inbox: queue.SimpleQueue[channel.Command] = queue.SimpleQueue()
        self._connection = connection
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, report: channel.Report) -> None:
        try:
            self._connection.sendall(channel.frame(report))
        except OSError:
            os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(channel.Log(record.levelno, self.format(record)))

    def _receive(self) -> None:
        # However the front process ends, the system closes its socket, and this process ends with it.
        try:
            stream = self._connection.makefile("rb")
            while header := stream.read(channel.LENGTH.size):
                self.inbox.put(channel.commands.decode(stream.read(*channel.LENGTH.unpack(header))))
        finally:
            os._exit(0)


def start(link: Link) -> tuple["Engine", Callable[[], None]]:
    """The engine, and a check that raises once a fault has left its GPU unusable."""
    # Imported here, for these take seconds, and the link is to be watched meanwhile.
    import torch
    import transformers

    from gateway.backends.load import load
    from gateway.engine.engine import Engine
    from gateway.runtime import machine, rehearsal, transfer

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    order = link.inbox.get()
    assert isinstance(order, channel.Load)
    torch.set_num_threads(order.hardware.threads or machine.usable_cores())
    runner, info = load(order.base, order.adapters, order.hardware, lambda *state: link.send(channel.Progress(*state)))
    device = torch.device(info.device)
    step_bytes = rehearsal.step_bytes(runner, device, info.context_length)
    machine.return_freed_memory()
    link.send(channel.Loaded(info, machine.free_memory(device), step_bytes))

    grant = link.inbox.get()
    assert isinstance(grant, channel.Allocate)
    limits = runner.allocate(grant.cache_bytes)
    graphs = order.hardware.graphs and runner.capture()
    transfer.wait(device)
    gc.freeze()  # or a full collection would walk all of torch and transformers in mid-stream
    link.send(channel.Ready(limits.pages * limits.page_size, graphs))
    return Engine(runner, limits), lambda: transfer.wait(device)


def serve(link: Link, engine: "Engine", check_device: Callable[[], None]) -> None:
    while True:
        while not engine.busy or not link.inbox.empty():
            match link.inbox.get():
                case channel.Submit(requests):
                    for request in requests:
                        engine.submit(request)
                case channel.Cancel(ids):
                    for request_id in ids:
                        engine.cancel(request_id)
        if events := engine.step():
            link.send(channel.Step(events))
        if any(event.error for event in events):
            check_device()  # better to end than to look healthy and fail every request


def main() -> None:
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    logging.getLogger("gateway").addHandler(link)
    logging.getLogger("gateway").propagate = False
    try:
        started = start(link)
    except LoadError as error:
        link.send(channel.Failed(str(error)))
    except Exception as error:
        log.setLevel(logging.DEBUG)
        log.debug("loading failed", exc_info=True)
        link.send(channel.Failed(f"{type(error).__name__}: {one_line(error)} (--verbose shows where)"))
    else:
        serve(link, *started)


if __name__ == "__main__":
    main()
