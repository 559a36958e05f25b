"""The state directory's database: opened, migrated and used on one thread, away from the event loop."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from gateway.core.errors import RequestError, one_line
from gateway.store.schema import MIGRATIONS, Migration

T = TypeVar("T")

_WAIT_FOR_LOCK = 5.0  # seconds; other processes may use the file too
_CANNOT_WRITE = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


class StateUnavailable(RequestError):
    status = 503
    code = "state_unavailable"


class NewerState(StateUnavailable):
    def __init__(self, version: int, known: int) -> None:
        super().__init__(
            f"The state database is from a newer release: its schema is version {version}, and this release knows "
            f"up to {known}. Upgrade gateway, or choose another directory with --state."
        )


class Database:
    """Each piece of work is one transaction. If the file can't be opened, the next piece tries again.

    On a disk that is full or read-only, it can still be read.
    """

    def __init__(self, directory: Path, migrations: Sequence[Migration] = MIGRATIONS) -> None:
        self.path = directory / "gateway.db"
        self._migrations = migrations
        self._thread = ThreadPoolExecutor(1, "store")
        self._connection: sqlite3.Connection | None = None

    async def open(self) -> None:
        await self.read(lambda _: None)

    async def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._run, "BEGIN", work))

    async def write(self, work: Callable[[sqlite3.Connection], T], durably: bool = False) -> T:
        """Any write outlasts the process. A durable one also outlasts a loss of power."""
        return await asyncio.wrap_future(self._thread.submit(self._run, "BEGIN IMMEDIATE", work, durably))

    async def erase(self) -> None:
        """What was deleted lies in the write-ahead log, or in the file, until this moves the one into the other."""
        await asyncio.wrap_future(self._thread.submit(self._checkpoint))

    async def aclose(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown()

    def _run(self, begin: str, work: Callable[[sqlite3.Connection], T], durably: bool = False) -> T:
        try:
            with self._connected(reads_only=begin == "BEGIN") as connection:
                connection.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
                with _transaction(connection, begin):
                    self._version(connection)  # a newer release may have migrated it meanwhile
                    return work(connection)
        except (sqlite3.Error, OSError) as error:
            why = error.strerror if isinstance(error, OSError) else one_line(error)  # clients aren't told the path
            raise StateUnavailable(
                f"The state database can't be used: {why}. Check the space and the permissions of --state."
            ) from error

    def _connected(self, reads_only: bool) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        try:
            self._connection = self._connection or self._connect()
        except sqlite3.Error as error:
            if not reads_only or error.sqlite_errorcode & 0xFF not in _CANNOT_WRITE:
                raise
            return contextlib.closing(self._connect_without_writing())
        return contextlib.nullcontext(self._connection)

    def _connect_without_writing(self) -> sqlite3.Connection:
        """Even a reader creates the log's index beside the file, unless it is told that it is alone."""
        how = "vfs=unix-none" if self.path.with_name(f"{self.path.name}-wal").exists() else "immutable=1"
        connection = sqlite3.connect(f"{self.path.absolute().as_uri()}?mode=ro&{how}", uri=True, isolation_level=None)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        return connection

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self.path.touch(0o600, exist_ok=False)  # SQLite gives its other files the same mode
        connection = sqlite3.connect(self.path, timeout=_WAIT_FOR_LOCK, isolation_level=None)
        try:
            if self._version(connection) < len(self._migrations):
                self._migrate(connection)
            # This doesn't wait for another process's lock. The other mode is only slower, until the next opening.
            with contextlib.suppress(sqlite3.OperationalError):
                connection.execute("PRAGMA journal_mode = WAL")
            # Foreign keys only now: a migration that rebuilds a table must not cascade.
            for setting in ("secure_delete = ON", "foreign_keys = ON"):
                connection.execute(f"PRAGMA {setting}")
            self._version(connection)  # the first read in that mode is what needs room
        except BaseException:
            connection.close()
            raise
        return connection

    def _checkpoint(self) -> None:
        if self._connection:
            with contextlib.suppress(sqlite3.Error):
                self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def _migrate(self, connection: sqlite3.Connection) -> None:
        with _transaction(connection, "BEGIN IMMEDIATE"):
            for migration in self._migrations[self._version(connection) :]:  # another process may have been first
                for statement in migration:
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {len(self._migrations)}")

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            raise NewerState(version, len(self._migrations))
        return version


@contextlib.contextmanager
def _transaction(connection: sqlite3.Connection, begin: str) -> Iterator[None]:
    connection.execute(begin)
    with connection:
        yield
