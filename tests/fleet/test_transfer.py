"""Test `copy-state` between SQLite, Redis and model files, and the rejection of invalid stores."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from server_process import ServerProcess

from bidshade import Shader
from bidshade.core.errors import InputError
from bidshade.service.config import ServiceConfig
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.redis_store import RedisStore
from bidshade.service.storage.state_copy import copy_state
from bidshade.service.storage.store import StoreError
from fleet.fake_exchange import FakeExchange


@pytest.fixture
def model_path(tmp_path):
    shader = Shader()
    for index in range(500):
        bid = shader.bid(3.0, f"p{index % 50}")
        shader.observe(bid, bid.price > 1)
    shader.save(tmp_path / "first.bidshade")
    return str(tmp_path / "first.bidshade")


def get_persistent_stats(stats):
    """Return `stats` without the entries that depend on the time or the process."""
    budgets = {name: (budget["spent"], budget["limit"]) for name, budget in stats["budgets"].items()}
    return stats | {"process": None, "problems": None, "exchanges": None, "budgets": budgets}


def test_state_is_preserved_by_copy_to_redis_and_back(fleet, tmp_path):
    config = "holdout = 0\n[budgets.shoes]\namount = 1000\n[exchanges.default]\ntimeout = 600\n"
    with ServerProcess(tmp_path / "alone", config) as sqlite_server:
        exchange = FakeExchange([sqlite_server], campaign="shoes")
        exchange.run_auctions(100)
        pending_bid_id = sqlite_server.request_bid(campaign="shoes")["id"]
        sqlite_server.post("/v1/rollout", share=0.5)
        initial_stats = sqlite_server.get_stats()
    # The server was killed before a final checkpoint, so the copy must include the journal.
    command = [sys.executable, "-m", "bidshade", "copy-state", "alone/bidshade.sqlite", fleet.redis.url]
    subprocess.run(command, cwd=tmp_path, check=True)

    server = fleet.create_server(config).start()
    assert get_persistent_stats(fleet.wait_for_consistent_stats()) == get_persistent_stats(initial_stats)
    assert server.send_notice("win", pending_bid_id) == 200
    final_stats = fleet.wait_for_consistent_stats(wins=exchange.win_count + 1)
    with pytest.raises(InputError, match="is in use"):
        copy_state(fleet.redis.url, str(tmp_path / "early.sqlite"))
    copy_state(fleet.redis.url, str(tmp_path / "live.bidshade"))
    server.stop()

    copy_state(fleet.redis.url, f"{fleet.redis.url}/1")
    copy_state(f"{fleet.redis.url}/1", str(tmp_path / "back.sqlite"))
    with ServerProcess(tmp_path, config, "--state", "back.sqlite") as restored_server:
        assert restored_server.send_notice("win", pending_bid_id) == 200
        assert get_persistent_stats(restored_server.get_stats()) == get_persistent_stats(final_stats)


def test_model_is_unchanged_by_copies_between_all_store_types(redis, model_path, tmp_path):
    names = ("a.bidshade", "b.sqlite", "c.sqlite", 0, 1, "d.sqlite", "e.bidshade", 2, "f.bidshade")
    addresses = [f"{redis.url}/{name}" if isinstance(name, int) else str(tmp_path / name) for name in names]
    for source, target in zip([model_path, *addresses], addresses, strict=False):
        copy_state(source, target)
    original, copied = (Shader.load(path) for path in (model_path, addresses[-1]))
    assert copied.outcome_count == 500
    assert np.array_equal(*(shader.bid_many([3.0] * 50, "p7").prices for shader in (original, copied)))


def test_copy_rejects_empty_source_nonempty_target_and_unknown_arm(redis, model_path, tmp_path):
    with pytest.raises(InputError, match="holds no state"):
        copy_state(redis.url, str(tmp_path / "new.sqlite"))
    copy_state(model_path, redis.url, "blue")
    with pytest.raises(InputError, match="already holds state"):
        copy_state(model_path, redis.url)
    with pytest.raises(InputError, match="with --arm: blue"):
        copy_state(redis.url, model_path, "green")


def test_interrupted_copy_is_rejected_on_open(redis, model_path, monkeypatch):
    def raise_store_error(*arguments):
        raise StoreError("the connection broke")

    monkeypatch.setattr(RedisStore, "commit", raise_store_error)
    with pytest.raises(InputError, match="connection broke"):
        copy_state(model_path, redis.url)
    with closing(open_store(redis.url)) as store, pytest.raises(InputError, match="unfinished copy"):
        resolve_settings(ServiceConfig(), store)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("HSET", "bidshade:settings", "version", "99"), "newer"),
        (("HSET", "bidshade:settings", "version", "junk"), "corrupt"),
        (("HSET", "bidshade:head", "generation", "junk"), "corrupt"),
        (("HSET", "bidshade:state", "model/landscape/head", "junk"), "corrupt"),
        (("HSET", "bidshade:state", "model/landscape/0", "junk"), "corrupt"),
        (("HDEL", "bidshade:state", "model/landscape/0"), "corrupt"),
        (("SET", "bidshade:state", "junk"), "WRONGTYPE"),
    ],
)
def test_copy_rejects_corrupt_or_newer_store_with_its_url(redis, model_path, command, message):
    copy_state(model_path, redis.url)
    redis.client.execute_command(*command)
    with pytest.raises(InputError, match=f"{redis.url}.*{message}"):
        copy_state(redis.url, model_path)


@pytest.mark.parametrize(
    "command", [("HSET", "bidshade:state", "summary", "junk"), ("XADD", "bidshade:journal", "*", "", "junk")]
)
def test_service_rejects_corrupt_store_with_its_url(fleet, model_path, command):
    copy_state(model_path, fleet.redis.url)
    fleet.redis.client.execute_command(*command)
    error_message = fleet.create_server().get_startup_error()
    assert fleet.redis.url in error_message and "corrupt" in error_message
