"""The state directory, for as long as a command runs."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

from gateway.core.errors import LoadError
from gateway.store.database import Database, NewerState, StateUnavailable
from gateway.store.responses import ResponseStore


def state_directory(given: Path | None) -> Path:
    if given:
        return Path(os.path.expanduser(given))  # noqa: PTH111 - pathlib's raises where a user has no home
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    return state_directory((base if base.is_absolute() else Path("~/.local/state")) / "gateway")


@contextlib.asynccontextmanager
async def response_store(directory: Path, retention_days: float) -> AsyncIterator[ResponseStore]:
    async with contextlib.aclosing(Database(directory)) as database:
        try:
            await database.open()
        except NewerState as error:
            raise LoadError(f"{database.path}: {error}") from None
        except StateUnavailable:
            pass  # models can be served without it, and the first sweep logs the reason
        store = ResponseStore(database, retention_days)
        sweeping = asyncio.create_task(store.keep_sweeping())
        try:
            yield store
        finally:
            sweeping.cancel()
