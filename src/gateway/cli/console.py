"""The log and the progress bars, on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger(__name__)


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=self.stream)
        self.flush()


def start_logging(verbose: bool) -> None:
    for name, level in (("gateway", logging.DEBUG if verbose else logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(level)


@contextmanager
def show_progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. Elsewhere, a line now and then."""
    log.info("loading %s", name)
    last_line = time.monotonic()
    with tqdm(total=1, disable=None, leave=False, bar_format="{percentage:3.0f}% {bar} {elapsed}") as bar:

        def on_progress(done: int, total: int) -> None:
            nonlocal last_line
            bar.update(done / total - bar.n)
            if bar.disable and time.monotonic() - last_line > 10:
                last_line = time.monotonic()
                log.info("loading %s: %d%%", name, 100 * done // total)

        yield on_progress
