"""Stored responses. Each holds only its own items and the id of the one before, so a chain grows linearly."""

import asyncio
import logging
import time
from collections.abc import Iterable
from sqlite3 import Connection

from gateway.core.errors import RequestError
from gateway.store.database import Database, StateUnavailable

log = logging.getLogger(__name__)

_SWEEP_SECONDS = 3600.0
_SWEEP_BATCH = 200  # requests get their turn between two batches


class NotStored(RequestError):
    status = 404
    code = "not_found"

    def __init__(self, what: str, param: str | None = None, advice: str = "Check the id.") -> None:
        super().__init__(f"{what} is not stored: it never was, or it was deleted or has expired. {advice}", param)


class ResponseStore:
    """Bodies are JSON. What has expired is out of reach at once, and off the disk at the next sweep.

    It holds the responses of one owner. To it, another's are not stored.
    """

    def __init__(self, database: Database, retention_days: float, owner: str = "") -> None:
        self._database, self._retention_days, self._owner = database, retention_days, owner

    def of(self, owner: str) -> "ResponseStore":
        return ResponseStore(self._database, self._retention_days, owner)

    async def save(
        self,
        response_id: str,
        previous_id: str | None,
        body: str,
        inputs: list[tuple[str, str]],
        outputs: list[tuple[str, str]],
    ) -> bool:
        """Whether it is now stored. An item is its id and its body."""

        def work(connection: Connection) -> None:
            connection.execute(
                "INSERT INTO responses (id, stored_at, previous_id, body, owner) VALUES (?, ?, ?, ?, ?)",
                (response_id, time.time(), previous_id, body, self._owner),
            )
            connection.executemany(
                "INSERT INTO response_items (response_id, position, is_output, id, body) VALUES (?, ?, ?, ?, ?)",
                ((response_id, at, at >= len(inputs), *item) for at, item in enumerate(inputs + outputs)),
            )

        try:
            await self._database.write(work)
        except StateUnavailable as error:
            log.warning("%s was not stored in %s. %s", response_id, self._database.path, error)
            return False
        return True

    async def get(self, response_id: str) -> tuple[str, list[str]]:
        """Its body and its output."""

        def work(connection: Connection) -> tuple[str, list[str]]:
            query = "SELECT body FROM responses WHERE id = ? AND stored_at > ? AND owner = ?"
            if not (row := connection.execute(query, (response_id, self._cutoff, self._owner)).fetchone()):
                raise NotStored(f"The response {response_id!r}")
            return row[0], [body for is_output, body in _items(connection, response_id) if is_output]

        return await self._database.read(work)

    async def chain(self, response_id: str, with_output: bool, param: str | None = None) -> list[str]:
        """The items that led to a response, oldest first. A chain with a gap is an error."""

        def work(connection: Connection) -> list[str]:
            links: list[str] = []
            link, query = response_id, "SELECT previous_id FROM responses WHERE id = ? AND stored_at > ? AND owner = ?"
            while link is not None:
                if not (row := connection.execute(query, (link, self._cutoff, self._owner)).fetchone()):
                    what = f"The response {link!r}" + (f", which {response_id!r} goes on from," if links else "")
                    raise NotStored(what, param, "To go on, send the whole conversation as `input`.")
                links.append(link)
                link = row[0]
            return [
                body
                for link in reversed(links)
                for is_output, body in _items(connection, link)
                if with_output or not is_output or link != response_id
            ]

        return await self._database.read(work)

    async def items(self, ids: Iterable[str]) -> dict[str, str]:
        """Clients choose the ids of their input, so what a model wrote comes first, and then the newest."""
        query = """SELECT item.body FROM response_items AS item JOIN responses ON responses.id = item.response_id
            WHERE item.id = ? AND stored_at > ? AND owner = ? ORDER BY is_output DESC, stored_at DESC LIMIT 1"""

        def find(connection: Connection, item_id: str) -> str:
            if not (row := connection.execute(query, (item_id, self._cutoff, self._owner)).fetchone()):
                raise NotStored(f"The item {item_id!r}", "input", "Send the item itself in place of the reference.")
            return str(row[0])

        return await self._database.read(lambda connection: {each: find(connection, each) for each in ids})

    async def delete(self, response_id: str) -> None:
        query, values = (
            "DELETE FROM responses WHERE id = ? AND stored_at > ? AND owner = ?",
            (response_id, self._cutoff, self._owner),
        )
        if not await self._database.write(lambda connection: connection.execute(query, values).rowcount):
            raise NotStored(f"The response {response_id!r}")

    async def sweep(self) -> None:
        """Every owner's."""
        query = "DELETE FROM responses WHERE id IN (SELECT id FROM responses WHERE stored_at <= ? LIMIT ?)"
        values = self._cutoff, _SWEEP_BATCH
        while await self._database.write(lambda connection: connection.execute(query, values).rowcount):
            pass
        await self._database.erase()

    async def keep_sweeping(self) -> None:
        while True:
            try:
                await self.sweep()
            except StateUnavailable as error:
                log.warning("responses can't be stored in %s. %s", self._database.path, error)
            await asyncio.sleep(_SWEEP_SECONDS)

    @property
    def _cutoff(self) -> float:
        return time.time() - self._retention_days * 86400


def _items(connection: Connection, response_id: str) -> Iterable[tuple[int, str]]:
    query = "SELECT is_output, body FROM response_items WHERE response_id = ? ORDER BY position"
    return connection.execute(query, (response_id,))
