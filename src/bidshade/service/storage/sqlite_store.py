"""The store for a single process: one SQLite file."""

import asyncio
import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from bidshade.core.errors import InputError
from bidshade.service.storage.store import START_POSITION, Checkpoint, JournalEntry, Store, StoreError

Result = TypeVar("Result")

_APPLICATION_ID = 0x62736864  # "bshd" in ASCII
_CACHED_STATEMENT_COUNT = 10  # small, because each cached statement retains a copy of its last parameters
# Older SQLite versions accept at most 999 parameters, and bids are blocked while a statement's bytes are copied.
_MAX_STATEMENT_ROWS, _MAX_STATEMENT_BYTES = 400, 2**19
# In WAL mode, synchronous = NORMAL passes each commit to the operating system, so it survives a killed process.
# A WAL checkpoint waits for the disk, so `commit` runs it; the automatic one starts only when the WAL is very long.
# Some builds default to secure_delete = ON, which overwrites deleted rows and so writes the whole journal twice.
_SETUP_SQL = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
PRAGMA wal_autocheckpoint = 65536;
PRAGMA journal_size_limit = 134217728;
BEGIN IMMEDIATE;
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE IF NOT EXISTS journal (position INTEGER PRIMARY KEY, time REAL, batch BLOB);
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS counters (name TEXT PRIMARY KEY, value INTEGER);
COMMIT;
"""


class SqliteStore:
    """A Store in one file, which is locked exclusively until `close`."""

    is_shared = False

    def __init__(self, path: str) -> None:
        self.name = path
        self.lock = threading.RLock()
        self._settings_cache: dict[str, bytes] | None = None
        if not Path(path).exists():
            Path(path).touch(mode=0o600)  # the file holds the key that encrypts bid ids
        try:
            self._database = sqlite3.connect(
                Path(path).absolute(), timeout=0, check_same_thread=False, cached_statements=_CACHED_STATEMENT_COUNT
            )
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            application_id, table_count = self._database.execute(
                "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
            ).fetchone()
            if table_count and application_id != _APPLICATION_ID:
                self._database.close()
                raise InputError(f"{path} is a database of another program (application_id is {application_id})")
            self._database.executescript(_SETUP_SQL)
            (self._position,) = self._database.execute("SELECT ifnull(max(position), 0) FROM journal").fetchone()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(f"{path} is in use by another process; multiple processes need Redis") from None
            raise InputError(f"cannot use {path} as the service's state: {error}") from error

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self.lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise StoreError(f"{self.name}: {error}") from error

    def append(self, *batches: bytes) -> None:
        with self._begin_transaction() as database:
            for batch in batches:
                self._position += 1  # AUTOINCREMENT would write a second page for every batch
                database.execute("INSERT INTO journal VALUES (?, ?, ?)", (self._position, time.time(), batch))

    def read(self, after: str, limit: int) -> list[JournalEntry]:
        with self._begin_transaction() as database:
            query = "SELECT CAST(position AS TEXT), time, batch FROM journal WHERE position > ? ORDER BY rowid LIMIT ?"
            return [*map(JournalEntry._make, database.execute(query, (int(after), limit)).fetchall())]

    def acquire_leadership(self) -> bool:
        return True

    def commit(self, changes: Mapping[str, bytes | None], position: str) -> bool:
        try:
            self._write_changes(changes, position)
        finally:  # also after a failure: on a full disk, a checkpoint makes the WAL's space reusable
            self._checkpoint_wal()
        return True

    def _checkpoint_wal(self) -> None:
        # SQLite would sync the WAL itself, but while holding `lock`, which blocks notices.
        with suppress(OSError), Path(f"{self.name}-wal").open("rb") as wal:
            os.fsync(wal.fileno())
        with suppress(StoreError), self._begin_transaction() as database:
            database.execute("PRAGMA wal_checkpoint")

    def _write_changes(self, changes: Mapping[str, bytes | None], position: str) -> None:
        # Use few statements: after each one, this thread waits for the GIL while notices wait for `lock`.
        deleted_keys = json.dumps([key for key, blob in changes.items() if blob is None])
        with self._begin_transaction() as database:
            database.execute("DELETE FROM journal WHERE position <= ?", (int(position),))
            database.execute("DELETE FROM state WHERE key IN (SELECT value FROM json_each(?))", (deleted_keys,))
            for rows in _group_rows(changes):
                database.execute(f"REPLACE INTO state VALUES {','.join(['(?,?)'] * len(rows))}", [*chain(*rows)])

    def load(self) -> Checkpoint:
        with self._begin_transaction() as database:
            state = dict(database.execute("SELECT key, value FROM state"))
        # A commit deletes the journal entries that it includes, so all remaining entries follow it.
        return Checkpoint(state, START_POSITION, int(bool(state)))

    def get_updates(self, generation: int) -> Checkpoint:
        return Checkpoint({}, START_POSITION, generation)

    def get_settings(self) -> Mapping[str, bytes]:
        with self._begin_transaction() as database:
            if self._settings_cache is None:
                self._settings_cache = dict(database.execute("SELECT name, value FROM settings"))
            return self._settings_cache

    def set_setting(self, name: str, value: bytes, *, replace: bool = True) -> None:
        with self._begin_transaction() as database:
            self._settings_cache = None
            on_conflict = "REPLACE" if replace else "IGNORE"
            database.execute(f"INSERT OR {on_conflict} INTO settings VALUES (?, ?)", (name, value))

    def get_counters(self) -> dict[str, int]:
        with self._begin_transaction() as database:
            return dict(database.execute("SELECT name, value FROM counters"))

    def drop_counters(self, names: Sequence[str]) -> None:
        with self._begin_transaction() as database:
            database.execute(
                "DELETE FROM counters WHERE name IN (SELECT value FROM json_each(?))", (json.dumps(names),)
            )

    def increment_counter(self, counter: str, amount: int, limit: int, min_count: int = 0) -> range:
        with self._begin_transaction() as database:
            (count,) = database.execute("SELECT value FROM counters WHERE name = ?", (counter,)).fetchone() or (0,)
            count = max(count, min_count)
            granted = range(count, max(count, min(count + amount, limit)))
            if granted:
                database.execute("REPLACE INTO counters VALUES (?, ?)", (counter, granted.stop))
        return granted

    def close(self) -> None:
        with self.lock:
            self._database.close()


def _group_rows(changes: Mapping[str, bytes | None]) -> Iterator[list[tuple[str, bytes]]]:
    """Yield the (key, value) pairs to write, in groups that each fit one statement."""
    rows: list[tuple[str, bytes]] = []
    byte_count = 0
    for key, blob in changes.items():
        if blob is not None:
            rows.append((key, blob))
            if (byte_count := byte_count + len(blob)) >= _MAX_STATEMENT_BYTES or len(rows) == _MAX_STATEMENT_ROWS:
                yield rows
                rows, byte_count = [], 0
    if rows:
        yield rows


async def call_inline_or_in_thread(store: Store, function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a short call to `store`: inline if it is an idle SqliteStore, which is far cheaper, else in a thread."""
    if isinstance(store, SqliteStore) and store.lock.acquire(blocking=False):
        try:
            return function(*arguments)
        finally:
            store.lock.release()
    return await asyncio.to_thread(function, *arguments)
