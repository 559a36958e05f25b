"""`gateway keys` and `gateway usage`. They work on the state directory, whether or not a server runs."""

import argparse
import contextlib
import datetime
import sys
import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import astuple, replace

from gateway.cli.state import state_directory
from gateway.core.errors import LoadError
from gateway.core.keys import Key, KeyTerms
from gateway.store.database import Database, StateUnavailable
from gateway.store.keys import KeyStore
from gateway.store.usage import SUMS, Ledger, UsageQuery, add_rows


async def run(given: argparse.Namespace) -> None:
    async with contextlib.aclosing(Database(state_directory(given.state))) as database:
        creates = given.command == "keys" and given.action == "create"
        if not creates and given.state and not database.path.parent.is_dir():
            raise LoadError(f"there is no directory {database.path.parent}. Give the server's own as --state.")
        try:
            await (_keys(given, KeyStore(database)) if given.command == "keys" else _usage(given, Ledger(database)))
        except StateUnavailable as error:
            raise LoadError(f"{database.path}: {error}") from None
        if creates:
            print(f"The key is shown only now. It is for servers with --state {database.path.parent}", file=sys.stderr)


async def _keys(given: argparse.Namespace, store: KeyStore) -> None:
    if given.action == "create":
        terms = {name: getattr(given, name) for name in KeyTerms.__struct_fields__}
        _, secret = await store.create(KeyTerms(**terms))
        print(secret, flush=True)
    elif given.action == "revoke":
        await store.revoke(given.name)
        print(f"The key {given.name!r} is revoked.", file=sys.stderr)
    else:
        keys = list((await store.by_digest()).values())
        heads = "name", "key", "status", "created", "expires", "rpm", "tpm", "concurrency", "models"
        print(msgspec.json.encode(keys).decode() if given.json else _table(heads, list(map(_key_row, keys))))


async def _usage(given: argparse.Namespace, ledger: Ledger) -> None:
    query = UsageQuery(**{name: value for name in UsageQuery.__struct_fields__ if (value := getattr(given, name))})
    rows = await ledger.rows(query)
    if given.json:
        print(msgspec.json.encode(rows).decode())
        return
    sums, first = add_rows({}, rows if given.daily else (replace(row, day="") for row in rows)), int(not given.daily)
    lines = [astuple(sums[name])[first:] for name in sorted(sums)]
    print(_table(("day", "key", "model", *SUMS)[first:], lines))


def _key_row(key: Key) -> tuple[object, ...]:
    has_expired = key.expires_at and key.expires_at <= time.time()
    status = "revoked" if key.revoked_at else "expired" if has_expired else "admin" if key.admin else "active"
    limits = key.requests_per_minute, key.tokens_per_minute, key.concurrency
    models = ", ".join(key.models or ["all"])
    return key.name, f"{key.hint}...", status, _date(key.created_at), _date(key.expires_at), *limits, models


def _date(seconds: float | None) -> str | None:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%MZ}" if seconds else None


def _table(heads: Sequence[str], rows: list[tuple[object, ...]]) -> str:
    def text(value: object) -> str:
        return "-" if value in (None, "") else str(value) if str(value).isprintable() else repr(value)

    lines = [[head.upper() for head in heads], *([text(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
