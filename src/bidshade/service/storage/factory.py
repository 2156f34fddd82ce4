"""Selection of the store backend for an address."""

from bidshade.service.storage.redis_store import RedisStore
from bidshade.service.storage.sqlite_store import SqliteStore
from bidshade.service.storage.store import Store


def open_store(address: str) -> Store:
    """Open a Redis store if `address` is a URL, and otherwise an SQLite store at that path."""
    return RedisStore(address) if "://" in address else SqliteStore(address)
