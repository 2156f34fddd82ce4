"""Budget enforcement and pacing in a real server process."""

import random
import time

import pytest
from server_process import ServerProcess, wait_until

AMOUNT = 0.5


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # A period that began in 1970 and ends in an hour is almost over, so pacing allows its whole amount.
    now = int(time.time())
    config = f"""
        holdout = 0.25
        [budgets]
        due = {{ amount = {AMOUNT}, period = {now + 3_600} }}
        silent = {{ amount = 0.1, period = {now + 3_600} }}
        killed = {{ amount = 0.1, period = {now + 3_600} }}
        fresh = {{ amount = 10, period = 100_000_000, start = {now} }}
        small = {{ amount = 0.01, period = {now + 3_600} }}
    """
    with ServerProcess(tmp_path_factory.mktemp("budgets"), config) as server:
        yield server


def place_bids(server, campaign, count, win_rate=1.0):
    """Request `count` bids, send their results, and return the spend of each arm."""
    spend = {"landscape": 0.0, "holdout": 0.0}
    for _ in range(count):
        bid = server.request_bid(2.0, campaign=campaign)
        if bid["id"]:
            won = random.random() < win_rate
            server.post("/v1/feedback", id=bid["id"], won=won)
            spend[bid["arm"]] += bid["price"] / 1000 * won
    return spend


def test_budget_is_spent_without_overspend_and_split_between_arms_by_traffic(server):
    rounds = []

    def is_spent():
        rounds.append(place_bids(server, "due", 200, win_rate=0.6))
        return sum(sum(spend.values()) for spend in rounds) >= 0.98 * AMOUNT

    wait_until(is_spent, 60)
    rounds.append(place_bids(server, "due", 200))
    holdout_spend, shaded_spend = (sum(spend[arm] for spend in rounds) for arm in ("holdout", "landscape"))
    stats = server.get_stats()
    assert holdout_spend + shaded_spend <= AMOUNT + 1e-9
    assert stats["budgets"]["due"]["spent"] == pytest.approx(holdout_spend + shaded_spend)
    assert holdout_spend / AMOUNT == pytest.approx(0.25, abs=0.08)


def test_bids_without_notices_reserve_their_full_price(server):
    no_bid_count = server.get_stats()["no_bids"].get("budget", 0)
    bids = [server.request_bid(2.0, campaign="silent") for _ in range(400)]
    assert 0 < sum(bid["price"] or 0 for bid in bids) / 1000 <= 0.1 + 1e-9
    assert server.get_stats()["no_bids"]["budget"] - no_bid_count == sum(bid["id"] is None for bid in bids) > 0


def test_spending_is_paced(server):
    assert 0 < sum(place_bids(server, "fresh", 300).values()) < 0.2


def test_budget_that_covers_only_a_few_wins_still_bids(server):
    assert wait_until(lambda: server.request_bid(2.0, campaign="small")["price"]) <= 2


def test_restart_after_kill_does_not_overspend(server):
    spend = sum(place_bids(server, "killed", 30).values())
    server.kill()
    later_spend = sum(place_bids(server.start(), "killed", 300).values())
    assert later_spend > 0
    assert spend + later_spend <= 0.1 + 1e-9
