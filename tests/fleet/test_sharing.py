"""Test that healthy instances on one Redis behave as a single service."""

import re

import pytest
from server_process import wait_until

from bidshade.shading.registry import POLICIES
from fleet.fake_exchange import FakeExchange
from fleet.fixtures import Fleet, suspend_process

ARMS = "".join(f'[arms.{policy}]\npolicy = "{policy}"\n' for policy in POLICIES)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("sharing"), f"{ARMS}[exchanges.default]\ntimeout = 1\n") as fleet:
        fleet.start_servers(1)  # started first, so that only one process compiles the kernels
        fleet.start_servers(2)
        yield fleet


@pytest.fixture
def initial_stats(fleet):
    """Return the stats left by earlier tests, after one win on each process has flushed its buffered events."""
    win_count = fleet.wait_for_consistent_stats()["wins"]
    for server in fleet.running_servers:
        assert server.send_notice("win", wait_until(lambda server=server: server.request_bid()["id"])) == 200
    return fleet.wait_for_consistent_stats(wins=win_count + len(fleet.running_servers), pending=0)


def test_duplicate_notices_are_counted_once_on_all_processes_within_5_seconds(fleet, initial_stats):
    exchange = FakeExchange(fleet.running_servers)
    exchange.run_auctions(600, notice_count=2)
    spend = pytest.approx(initial_stats["spend"] + exchange.spend)
    fleet.wait_for_consistent_stats(
        5, bids=initial_stats["bids"] + exchange.bid_count, wins=initial_stats["wins"] + exchange.win_count, spend=spend
    )
    final_stats = fleet.wait_for_consistent_stats(
        pending=0, losses=initial_stats["losses"] + exchange.bid_count - exchange.win_count
    )
    assert all(final_stats["learned"][policy] > initial_stats["learned"][policy] for policy in POLICIES)
    assert final_stats["arms"]["holdout"]["bids"] > initial_stats["arms"]["holdout"]["bids"]
    # The dashboard displays the curves as well as the stats.
    curves = [server.get("/v1/curves") for server in fleet.running_servers]
    assert curves[0]["curves"] and all(server_result == curves[0] for server_result in curves)
    win_metrics = [
        re.findall(r"^bidshade_wins_total.*", server.http.get("/metrics").text, re.M)
        for server in fleet.running_servers
    ]
    assert win_metrics[0] and all(server_result == win_metrics[0] for server_result in win_metrics)
    assert wait_until(lambda: fleet.redis.client.xlen("bidshade:journal") < 50)


def test_win_journaled_before_its_bid_is_recorded_and_trained_on_once(fleet, initial_stats):
    bidder, leader = fleet.get_follower(), fleet.wait_for_leader()
    # A bidder suspended right after a bid has usually not journaled it yet. Retry until that has occurred 3 times.
    out_of_order_count = trained_count = 0
    for attempt_count in range(1, 31):
        bid = wait_until(lambda: (response := bidder.request_bid())["id"] and response)
        with suspend_process(bidder.process):
            assert leader.send_notice("win", bid["id"]) == 200
            stats = leader.get_stats()
        out_of_order_count += stats["exchanges"][0]["bids"] < initial_stats["exchanges"][0]["bids"] + attempt_count
        trained_count += bid["arm"] != "holdout"
        if out_of_order_count == 3:
            break
    assert out_of_order_count
    wait_until(
        lambda: leader.get_stats()["exchanges"][0]["bids"] == initial_stats["exchanges"][0]["bids"] + attempt_count
    )
    final_stats = fleet.wait_for_consistent_stats(
        wins=initial_stats["wins"] + attempt_count, bids=initial_stats["bids"] + attempt_count, pending=0
    )
    assert sum(final_stats["learned"].values()) == sum(initial_stats["learned"].values()) + trained_count
    assert final_stats["losses"] == initial_stats["losses"]


def test_routing_feedback_is_shared_by_all_processes(fleet):
    servers, prices = fleet.running_servers, {"expensive": 2.0, "cheap": 0.5}
    for index in range(300):
        choice = servers[index % 3].post("/v1/route", exchanges=[[*prices][index % 2]])
        for receiver in (servers[index % 3 - 1], servers[index % 3 - 2]):
            clicked = index % 4 < 2 or choice["exchange"] == "cheap"
            receiver.post("/v1/route/feedback", id=choice["id"], price=prices[choice["exchange"]], clicked=clicked)
    totals = wait_until(
        lambda: (
            (routing_stats := fleet.wait_for_consistent_stats()["routing"])["cheap"]["impressions"] == 150
            and routing_stats
        )
    )
    assert (totals["expensive"]["impressions"], totals["expensive"]["clicks"]) == (150, 75)
    for server in servers:
        assert [server.post("/v1/route")["exchange"] for _ in range(20)].count("cheap") >= 15


def test_rollout_change_propagates_to_all_processes(fleet):
    changes = [{"mode": "off", "share": 1.0}, {"mode": "shadow", "share": 1.0}, {"mode": "shade", "share": 1.0}]
    for server, change in zip(fleet.running_servers, changes, strict=True):
        assert server.post("/v1/rollout", **change)["stored"]
        fleet.wait_for_consistent_stats(5, rollout=change)
        if change["mode"] != "shade":
            prices = [bidder.request_bid(2.0, auction="first-price")["price"] for bidder in fleet.running_servers]
            assert prices == [2.0] * 3
