"""Test a budget that several instances share."""

import time

from server_process import wait_until

from fleet.fake_exchange import FakeExchange
from fleet.fixtures import suspend_process


def format_budget_config(campaign, amount):
    """Return the TOML of a budget that is near the end of its period, so that pacing does not limit bids."""
    return f"[budgets.{campaign}]\namount = {amount}\nperiod = 1000000000\nstart = {int(time.time()) - 999_900_000}\n"


def bid_until_exhausted(exchange, idle_seconds=1.0):
    """Run auctions until the service has returned no bid for `idle_seconds`."""
    deadline = time.monotonic() + idle_seconds
    while time.monotonic() < deadline:
        if exchange.run_auction():
            deadline = time.monotonic() + idle_seconds


def test_budget_is_spent_and_enforced_across_redis_and_server_failures(fleet):
    fleet.config += format_budget_config("healthy", 0.5) + format_budget_config("faulty", 0.5)
    first_server, second_server, idle_server = servers = fleet.start_servers(3)

    # The idle server must return its lease.
    healthy_exchange = FakeExchange([first_server, second_server], campaign="healthy")
    with healthy_exchange.run_in_background():
        wait_until(lambda: healthy_exchange.spend >= 0.98 * 0.5, 60)
    bid_until_exhausted(healthy_exchange)
    assert healthy_exchange.spend <= 1.01 * 0.5
    fleet.wait_for_consistent_stats(**healthy_exchange.expected_totals)

    faulty_exchange = FakeExchange(servers, campaign="faulty")
    while faulty_exchange.spend < 0.1:
        faulty_exchange.run_auction()
    fleet.redis.kill()
    initial_bid_count = faulty_exchange.bid_count
    for server in servers:
        # The floor fixes the price; otherwise the rest of a lease could cover a lower bid after a no-bid.
        faulty_exchange.servers = [server]
        while faulty_exchange.run_auction(floor=3.0):
            assert faulty_exchange.spend <= 1.05 * 0.5
        assert server.request_bid()["price"] and not faulty_exchange.run_auction(floor=3.0)
    assert faulty_exchange.bid_count > initial_bid_count

    fleet.redis.start()
    faulty_exchange.servers = [second_server, idle_server]
    first_server.kill()
    with faulty_exchange.run_in_background():
        faulty_exchange.servers.append(first_server.start())
        wait_until(lambda: faulty_exchange.spend >= 0.3, 60)
    fleet.wait_for_consistent_stats(wins=healthy_exchange.win_count + faulty_exchange.win_count)
    bid_until_exhausted(faulty_exchange)
    stats = fleet.wait_for_consistent_stats(wins=healthy_exchange.win_count + faulty_exchange.win_count)
    assert stats["budgets"]["faulty"]["spent"] == faulty_exchange.expected_totals["spend"]
    assert faulty_exchange.spend <= 1.05 * 0.5


def test_spent_budget_is_not_leased_again_after_store_rollback(fleet):
    fleet.config += format_budget_config("c", 0.3)
    (server,) = fleet.start_servers(1)
    exchange, client = FakeExchange([server], campaign="c"), fleet.redis.client
    with suspend_process(server.process):
        snapshot = {key: client.dump(key) for key in client.scan_iter() if client.pttl(key) == -1}
    while exchange.spend < 0.2:
        exchange.run_auction()
    server.stop()
    client.flushdb()
    for key, dump in snapshot.items():
        client.restore(key, 0, dump)

    assert server.start().get("/healthz")["status"] == "degraded"
    bid_until_exhausted(exchange)
    assert exchange.spend <= 1.05 * 0.3


def test_budget_loaded_on_follower_before_leader_is_enforced(fleet):
    fleet.start_servers(2)
    leader, follower = fleet.wait_for_leader(), fleet.get_follower()
    budget_config = follower.config + format_budget_config("c", 0.3)
    assert follower.reload_config(budget_config) == "reread"
    exchange = FakeExchange([follower], campaign="c")
    with exchange.run_in_background():
        wait_until(lambda: exchange.spend >= 0.1, 60)
    wait_until(lambda: follower.get_stats()["budgets"]["c"]["spent"] == exchange.expected_totals["spend"])
    assert leader.reload_config(budget_config) == "reread"
    exchange.servers.append(leader)
    with exchange.run_in_background():
        wait_until(lambda: exchange.spend >= 0.98 * 0.3, 60)
    bid_until_exhausted(exchange)
    stats = fleet.wait_for_consistent_stats(**exchange.expected_totals)
    assert stats["budgets"]["c"]["spent"] == exchange.expected_totals["spend"]
    assert exchange.spend <= 1.01 * 0.3


def test_follower_does_not_bid_while_its_budget_schedule_differs_from_leader(fleet):
    fleet.config += "[budgets.c]\namount = 1000\n"
    (leader,) = fleet.start_servers(1)
    fleet.wait_for_leader().request_bid(campaign="c")
    follower = fleet.create_server(fleet.config + "period = 3600").start()
    wait_until(lambda: [problem["kind"] for problem in follower.get("/healthz")["problems"]] == ["budget_schedule"])
    wait_until(lambda: follower.request_bid(campaign="c")["price"] is None)
    leader.stop()
    wait_until(lambda: follower.request_bid(campaign="c")["price"] and follower.get("/healthz")["status"] == "ok")
