"""The interface that the SQLite and Redis stores implement."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import msgspec

from bidshade.core.errors import InputError

STORE_VERSION = 3
START_POSITION = "0"  # the position before the first entry

StateChanges = dict[str, bytes | None]  # a value of None deletes the key


def select_by_prefix(state: Mapping[str, bytes], prefix: str) -> dict[str, bytes]:
    """Return the entries whose key starts with `prefix`, keyed by the rest of the key."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


class StoreError(Exception):
    """The store is unreachable, full or broken."""


@contextmanager
def wrap_decode_errors(name: str) -> Iterator[None]:
    """Convert errors from decoding stored data into an InputError that contains the store's `name`."""
    try:
        yield
    except InputError as error:
        raise (error if name in str(error) else InputError(f"cannot use {name}: {error}")) from None
    except (msgspec.DecodeError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"cannot use {name}: it is corrupt ({error})") from error


class JournalEntry(NamedTuple):
    position: str
    time: float  # by the store's clock, the only clock that all bidders share
    batch: bytes  # an encoded EventBatch


class Checkpoint(NamedTuple):
    state: dict[str, bytes]
    position: str  # the journal position of the last entry that `state` includes
    generation: int  # the number of commits


class Store(Protocol):
    """A journal, checkpointed state, settings and counters. Every method may block, and may raise StoreError."""

    name: str  # the address without credentials, for messages
    is_shared: bool  # whether other processes can use the store concurrently

    def append(self, *batches: bytes) -> None:
        """Append `batches` to the journal. Once this returns, they survive a crash of this process."""

    def read(self, after: str, limit: int) -> list[JournalEntry]:
        """Return up to `limit` journal entries that follow the position `after`."""

    def acquire_leadership(self) -> bool:
        """Acquire or renew the exclusive right to commit. Return whether this process holds it."""

    def commit(self, changes: Mapping[str, bytes | None], position: str) -> bool:
        """Atomically apply `changes` to the state and trim the journal up to `position`.

        Return False if this process is not the leader, or if another has committed since its last load or commit.
        """

    def load(self) -> Checkpoint:
        """Return the complete committed state."""

    def get_updates(self, generation: int) -> Checkpoint:
        """Return the keys committed since `generation`, except those under LEADER_ONLY_PREFIX."""

    def get_settings(self) -> Mapping[str, bytes]:
        """Return all settings. The result is the same object until a setting changes."""

    def set_setting(self, name: str, value: bytes, *, replace: bool = True) -> None:
        """Store a setting. If `replace` is false, an existing value is retained."""

    def get_counters(self) -> dict[str, int]: ...

    def drop_counters(self, names: Sequence[str]) -> None: ...

    def increment_counter(self, counter: str, amount: int, limit: int, min_count: int = 0) -> range:
        """Atomically add up to `amount` to `counter` without exceeding `limit`. Return range(old count, new count).

        `min_count` is a count that the caller has observed. If the store has lost writes, it is restored first.
        """

    def close(self) -> None: ...
