"""Test that a replica's models equal those of the leader."""

import math
import random
from contextlib import closing
from statistics import fmean

import pytest

from bidshade.routing.policies.registry import ROUTING_POLICIES
from bidshade.service.config import parse_config
from bidshade.service.learning.state import SharedState
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store
from bidshade.service.storage.store import START_POSITION
from bidshade.shading.registry import POLICIES
from fleet.fake_exchange import FakeExchange


def train_and_replicate(url, config, train):
    """Run 5 rounds of `train(leader, replica)`, each followed by a commit.

    Return the leader's state, a replica that applied each commit, and a state loaded after the last commit.
    """
    with closing(open_store(url)) as store:
        settings = resolve_settings(parse_config(config), store)
        leader, replica, generation = SharedState(settings, {}), SharedState(settings, {}), 0
        for _ in range(5):
            train(leader, replica)
            assert store.acquire_leadership() and store.commit(leader.collect_changes(), START_POSITION)
            changes, _, generation = store.get_updates(generation)
            replica.apply_checkpoint(changes)
        return leader, replica, SharedState(settings, store.load().state)


@pytest.mark.parametrize("policy", [*POLICIES, "landscape:win_rate=0.6"])
def test_replica_bids_equal_leader_bids(redis, policy):
    rng = random.Random(0)

    def train(leader, replica):
        (leader_shader,), (replica_shader,) = leader.shaders.values(), replica.shaders.values()
        for _ in range(400):
            bid = replica_shader.bid(rng.uniform(1, 4), f"p{int(rng.paretovariate(0.3))}")
            leader_shader.observe_context(
                bid.context, bid.price or 0.0, (bid.price or 0) > rng.uniform(0.5, 2), math.nan
            )

    # Small enough that rows are evicted and reused.
    memory_mb = {"edsw-ucb": 23, "sw-ucb": 5}.get(policy, 3 if policy.endswith(("ucb", "greedy", "ts")) else 1)
    states = train_and_replicate(redis.url, {"policy": policy, "memory_mb": memory_mb}, train)
    prices = []
    for (shader,) in (state.shaders.values() for state in states):
        shader.reseed(1)
        prices.append([shader.bid(2.5, f"p{index % 40}").price for index in range(200)])
    assert prices[0] == prices[1] == prices[2]


@pytest.mark.parametrize("policy", ROUTING_POLICIES)
def test_replica_router_selects_best_exchange_from_leader_statistics(redis, policy):
    rng = random.Random(0)
    policy += ":horizon=3000" * (policy == "cs-etc")  # ends its exploration phase within the test

    def train(leader, replica):
        for _ in range(600):
            choice = replica.router.choose()
            is_good = choice.exchange == "good"
            leader.router.observe(choice, rng.random() < (0.8 if is_good else 0.1), 0.5 if is_good else 2.0)

    leader, *states = train_and_replicate(
        redis.url, {"routing": {"exchanges": ["bad", "good"], "policy": policy}}, train
    )
    for state in states:
        assert state.router.totals() == leader.router.totals()
        assert [state.router.choose().exchange for _ in range(100)].count("good") > 80


def test_replicas_explore_independently_and_idle_leader_has_no_changes(redis):
    leader, *states = train_and_replicate(redis.url, {"policy": "ts"}, lambda leader, replica: None)
    first_prices, second_prices = ([state.shaders["ts"].bid(2.5).price for _ in range(50)] for state in states)
    assert first_prices != second_prices
    assert leader.collect_changes() == {}


def test_new_process_loads_trained_model_and_applies_rollout_despite_different_config(fleet):
    (old_server,) = fleet.start_servers(1)
    exchange = FakeExchange([old_server])
    for _ in range(2):
        exchange.run_auctions(300)
        fleet.wait_for_consistent_stats(bids=exchange.bid_count, pending=0)
    new_server = fleet.create_server(f"{fleet.config}[rollout]\nshare = 0.9999999").start()
    outcome_count = old_server.get_stats()["learned"]["landscape"]
    assert outcome_count > 500 and f"having learned from {outcome_count} results" in new_server.log_text
    new_server_prices, old_server_prices = (
        [server.request_bid(3.0, placement="top")["price"] for _ in range(30)] for server in (new_server, old_server)
    )
    assert fmean(new_server_prices) == pytest.approx(fmean(old_server_prices), abs=0.1)
    old_server.post("/v1/rollout", mode="off")
    fleet.wait_for_consistent_stats(5, rollout={"mode": "off", "share": 1.0})
