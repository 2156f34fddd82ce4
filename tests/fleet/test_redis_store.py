"""Test the guarantees of RedisStore, reproducing each race condition as a fixed sequence of calls."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from server_process import wait_until

from bidshade.core.errors import InputError
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.identity import get_or_create_id_key
from bidshade.service.storage.store import START_POSITION, StoreError
from fleet.fixtures import find_free_port, suspend_process


@pytest.fixture
def stores(redis):
    with ExitStack() as stack:
        store_pair = [stack.enter_context(closing(open_store(redis.url))) for _ in range(2)]
        assert get_or_create_id_key(store_pair[0]) == get_or_create_id_key(store_pair[1])
        yield store_pair


def expire_lease(redis):
    redis.client.delete("bidshade:lease")


def test_only_lease_holder_can_commit(stores):
    first_store, second_store = stores
    assert first_store.acquire_leadership() and not second_store.acquire_leadership()
    assert not second_store.commit({"a": b"2"}, START_POSITION)
    assert first_store.commit({"a": b"1"}, START_POSITION)
    assert second_store.load().state == {"a": b"1"}


def test_leader_that_regains_lease_cannot_commit_stale_state(redis, stores):
    old_leader, new_leader = stores
    assert old_leader.acquire_leadership() and old_leader.commit({"a": b"old"}, START_POSITION)
    for batch in (b"1", b"2", b"3"):
        old_leader.append(batch)
    expire_lease(redis)
    assert new_leader.acquire_leadership() and new_leader.commit(
        {"a": b"new"}, new_leader.read(new_leader.load().position, 2)[-1].position
    )
    expire_lease(redis)
    assert old_leader.acquire_leadership()
    assert old_leader.read(START_POSITION, 10) == []  # the third entry must not be returned without the trimmed ones
    assert not old_leader.commit({"a": b"stale"}, START_POSITION)
    state, position, _ = old_leader.load()
    assert state == {"a": b"new"} and [entry.batch for entry in old_leader.read(position, 10)] == [b"3"]
    assert old_leader.commit({"a": b"next"}, position)


def test_commit_fails_after_redis_loses_previous_commit(redis, stores):
    store = stores[0]
    assert (
        store.acquire_leadership()
        and store.commit({"a": b"1"}, START_POSITION)
        and store.commit({"a": b"2"}, START_POSITION)
    )
    redis.client.hincrby("bidshade:head", "generation", -1)
    assert not store.commit({"b": b"3"}, START_POSITION)


def test_commit_trims_journal_and_replicas_fetch_only_public_changes(redis, stores):
    leader, replica = stores
    for _ in range(50):
        leader.append(b"batch")
    assert leader.acquire_leadership() and leader.commit({"a": b"1", "b": b"1", "private/c": b"1"}, START_POSITION)
    generation = replica.load().generation
    last_position = leader.read(START_POSITION, 100)[-1].position
    assert leader.commit({"b": b"2", "private/c": None, "private/d": b"2"}, last_position)
    assert replica.get_updates(generation).state == {"b": b"2"}
    assert replica.load().state == {"a": b"1", "b": b"2", "private/d": b"2"}
    assert redis.client.xlen("bidshade:journal") == 1


def test_concurrent_counter_increments_are_disjoint_and_within_limit(stores):
    with ThreadPoolExecutor(4) as pool:
        allocated_ranges = pool.map(lambda index: stores[index % 2].increment_counter("budget", 7, 1_000), range(200))
        assert sorted(number for allocated_range in allocated_ranges for number in allocated_range) == [*range(1_000)]
    assert stores[0].increment_counter("large", 2**52 - 1, 2**52) == range(2**52 - 1)


def test_full_redis_rejects_appends_but_accepts_commit_that_frees_memory(redis, stores):
    store = stores[0]
    for _ in range(40):
        store.append(bytes(100_000))
    redis.client.config_set("maxmemory", redis.client.info()["used_memory"] - 2_000_000)
    with pytest.raises(StoreError, match="maxmemory"):
        store.append(b"more")
    assert store.get_settings() and store.acquire_leadership()
    assert store.commit({"a": b"1"}, store.read(store.load().position, 100)[-1].position)

    def try_append():
        with suppress(StoreError):
            store.append(b"more")
            return True

    assert wait_until(try_append)


def test_flushed_redis_rejects_store_operations(redis, stores):
    store = stores[0]
    assert len(store.increment_counter("budget", 10, 10)) == 10
    redis.client.flushall()
    for call in (
        lambda: store.increment_counter("budget", 10, 10),
        lambda: store.append(b"x"),
        store.acquire_leadership,
        store.load,
    ):
        with pytest.raises(StoreError, match="lost this fleet's state"):
            call()
    assert redis.client.dbsize() == 0


def test_append_to_suspended_redis_times_out(redis, stores):
    start_time = time.monotonic()
    with suspend_process(redis.process), pytest.raises(StoreError):
        stores[0].append(b"x")
    assert time.monotonic() - start_time < 10


def test_open_store_warns_of_eviction_and_rejects_disabled_persistence(redis, caplog):
    open_store(redis.url).close()
    assert not caplog.text
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    open_store(redis.url).close()
    assert "noeviction" in caplog.text
    redis.client.config_set("appendonly", "no")
    with pytest.raises(InputError, match="appendonly yes"):
        open_store(redis.url)


def test_invalid_url_errors_omit_password_and_list_schemes(redis):
    with pytest.raises(StoreError, match=r"^redis://127\.0\.0\.1:") as exc_info:
        open_store(f"redis://:hunter2@127.0.0.1:{find_free_port()}")
    assert "hunter2" not in str(exc_info.value)
    for url in (redis.url.replace("redis", "http"), f"{redis.url}?colour=red"):
        with pytest.raises(InputError, match="redis://, rediss://"):
            open_store(url)
