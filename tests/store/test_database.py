import asyncio
import contextlib
import sqlite3
from pathlib import Path

import pytest

from gateway.cli.state import state_directory
from gateway.store.database import Database, NewerState, StateUnavailable
from gateway.store.schema import MIGRATIONS
from gateway.store.state import open_state
from tests.support.server import run

FIRST = ("CREATE TABLE notes (text TEXT)", "INSERT INTO notes VALUES ('kept')")
SECOND = ("ALTER TABLE notes ADD COLUMN owner TEXT DEFAULT 'nobody'",)


async def notes(directory, *migrations):
    async with contextlib.aclosing(Database(directory, migrations)) as database:
        return await database.read(lambda connection: connection.execute("SELECT * FROM notes").fetchall())


def set_version(directory, version):
    with contextlib.closing(sqlite3.connect(directory / "gateway.db")) as connection:
        connection.execute(f"PRAGMA user_version = {version}")


def test_each_migration_runs_once_and_a_failed_one_leaves_no_trace(tmp_path):
    assert asyncio.run(notes(tmp_path, FIRST)) == [("kept",)]
    with pytest.raises(StateUnavailable, match="no such table"):
        asyncio.run(notes(tmp_path, FIRST, SECOND, ("DELETE FROM notes", "DROP TABLE missing")))
    assert asyncio.run(notes(tmp_path, FIRST)) == [("kept",)]
    for _ in range(2):
        assert asyncio.run(notes(tmp_path, FIRST, SECOND)) == [("kept", "nobody")]


def test_several_may_open_a_new_database_at_once(tmp_path):
    async def race(directory):
        return await asyncio.gather(*(notes(directory, FIRST, SECOND) for _ in range(4)))

    for attempt in range(10):
        assert asyncio.run(race(tmp_path / str(attempt))) == [[("kept", "nobody")]] * 4


def test_the_command_refuses_a_newer_database_and_leaves_it_alone(tmp_path):
    set_version(tmp_path, len(MIGRATIONS) + 1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run("serve", "--adapters", tmp_path, "--port", 0, "--state", tmp_path)
    assert (result.returncode, "newer release" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_database_that_becomes_newer_is_no_longer_used(tmp_path):
    async def scenario():
        async with contextlib.aclosing(Database(tmp_path, [FIRST])) as database:
            await database.open()
            set_version(tmp_path, 2)
            await database.write(lambda connection: connection.execute("DELETE FROM notes"))

    with pytest.raises(NewerState):
        asyncio.run(scenario())


def test_a_directory_that_cannot_be_made_is_tried_again(tmp_path, caplog):
    (obstacle := tmp_path / "file").touch()

    async def scenario():
        async with open_state(obstacle / "state", 30) as state:
            store = state.responses
            assert not await store.save("a", None, "{}", [], [])
            with pytest.raises(StateUnavailable, match="--state"):
                await store.get("a")
            obstacle.unlink()
            assert await store.save("a", None, "{}", [], [])

    asyncio.run(scenario())
    assert "a was not stored" in caplog.text


@pytest.mark.parametrize(("xdg", "expected"), [("/x", "/x"), ("", "/h/.local/state"), ("relative", "/h/.local/state")])
def test_the_default_directory(monkeypatch, xdg, expected):
    monkeypatch.setenv("HOME", "/h")
    monkeypatch.setenv("XDG_STATE_HOME", xdg)
    assert state_directory(None) == Path(expected, "gateway")
    assert state_directory(Path("mine")) == Path("mine")
