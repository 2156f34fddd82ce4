"""/healthz reports each problem with its cause, and clears it when it ends."""

import random

import pytest
from simulated_service import MIDNIGHT_TIMESTAMP, SimulatedService

SHORT_TIMEOUT_CONFIG = "[exchanges.default]\ntimeout = 2\n"


def get_problem_causes(service):
    service.get_stats()
    health = service.get("/healthz")
    assert (health["status"] == "ok") == (not health["problems"])
    assert all(problem["remedy"] and problem["since"] >= MIDNIGHT_TIMESTAMP for problem in health["problems"])
    return {problem["kind"]: problem["cause"] for problem in health["problems"]}


def simulate_auctions(service, count, send_notice=lambda bid_id: None, **body):
    """Run `count` auctions, call `send_notice` with the id of each winning bid, and return those ids."""
    rng, win_ids = random.Random(0), []
    for _ in range(count):
        bid = service.request_bid(2.4, **body)
        if (bid["price"] or 0) >= rng.lognormvariate(0, 0.4):
            win_ids.append(bid["id"])
            send_notice(bid["id"])
        service.advance_clock(0.05)
    return win_ids


@pytest.mark.parametrize("seconds", [5, 300])
def test_clock_step_loses_no_win_and_stops_neither_bidding_nor_training(tmp_path, seconds):
    config = SHORT_TIMEOUT_CONFIG + "[budgets.c]\namount = 1000\nperiod = 3600"
    with SimulatedService(tmp_path, config) as service:

        def send_win(bid_id):
            assert service.send_notice("win", bid_id) == 200

        delayed_win_ids = simulate_auctions(service, 100, campaign="c")
        win_ids = simulate_auctions(service, 200, send_win, campaign="c")
        service.clock_offset_seconds = 7_200
        win_ids += simulate_auctions(service, 20, send_win, campaign="c")
        assert "+7,200 seconds" in get_problem_causes(service)["clock"]
        win_ids += simulate_auctions(service, 20 * seconds, send_win, campaign="c")
        for bid_id in delayed_win_ids:
            send_win(bid_id)
        service.clock_offset_seconds = 0
        service.advance_clock(70)
        before = service.get_stats()
        win_ids += simulate_auctions(service, 400, send_win, campaign="c")
        service.advance_clock(70)
        after = service.get_stats()
        assert "clock" not in get_problem_causes(service)
    assert after["wins"] == len(delayed_win_ids + win_ids)
    assert (
        after["bids"] - before["bids"] == 400 and after["learned"]["landscape"] > before["learned"]["landscape"] + 300
    )
    assert after["budgets"]["c"]["spent"] > before["budgets"]["c"]["spent"]


def test_wins_after_the_timeout_raise_late_wins(tmp_path):
    with SimulatedService(tmp_path, SHORT_TIMEOUT_CONFIG) as service:
        simulate_auctions(service, 300, lambda bid_id: service.send_notice("win", bid_id))
        late_win_ids = simulate_auctions(service, 100)
        service.advance_clock(20)
        for bid_id in late_win_ids:
            service.send_notice("win", bid_id)
        assert "after the timeout" in get_problem_causes(service)["late_wins"]


def test_missing_billing_notices_raise_no_billing(tmp_path):
    with SimulatedService(tmp_path, SHORT_TIMEOUT_CONFIG + "billing = true") as service:
        simulate_auctions(service, 300, lambda bid_id: service.send_notice("win", bid_id))
        assert [*get_problem_causes(service)] == ["no_billing"]


def test_eviction_raises_a_problem_that_later_clears(tmp_path):
    with SimulatedService(tmp_path, "max_pending = 1\n" + SHORT_TIMEOUT_CONFIG) as service:
        simulate_auctions(service, 100, lambda bid_id: service.send_notice("win", bid_id))
        assert "evicted" in get_problem_causes(service)
        service.advance_clock(320)
        assert not get_problem_causes(service)


def test_unfilled_id_macro_raises_unfilled_id_and_no_notices(tmp_path):
    with SimulatedService(tmp_path, SHORT_TIMEOUT_CONFIG) as service:
        simulate_auctions(service, 100, lambda bid_id: service.send_notice("win", "${BIDSHADE_ID}"))
        causes = get_problem_causes(service)
        assert "macro" in causes["unfilled_id"] and "unfilled id" in causes["no_notices"]


def test_no_notices_ignores_a_single_bid_and_clears_when_wins_resume(tmp_path):
    with SimulatedService(tmp_path, SHORT_TIMEOUT_CONFIG) as service:
        service.request_bid()
        simulate_auctions(service, 200, lambda bid_id: service.send_notice("win", bid_id), exchange="adx")
        assert not get_problem_causes(service)
        unreported_win_ids = simulate_auctions(service, 300, exchange="adx")
        service.advance_clock(5)
        since = service.get("/healthz")["problems"][0]["since"]
        service.advance_clock(5)
        assert [
            (problem["kind"], problem["subject"], problem["since"]) for problem in service.get_stats()["problems"]
        ] == [("no_notices", "adx", since)]
        service.send_notice("win", unreported_win_ids[-1])
        assert "no_notices" not in get_problem_causes(service)


def test_time_zone_change_does_not_reset_budget_spend(tmp_path):
    costs, config = [], SHORT_TIMEOUT_CONFIG + "[budgets.c]\namount = 0.05\n"
    for now, zone in ((80_000, ""), (80_100, 'timezone = "Europe/London"')):
        with SimulatedService(tmp_path, config + zone, MIDNIGHT_TIMESTAMP + now) as service:
            for _ in range(600):
                if (bid := service.request_bid(2.4, campaign="c"))["price"]:
                    costs.append(bid["price"] / 1000)
                    service.send_notice("win", bid["id"])
                service.advance_clock(0.1)
    assert 0.04 < sum(costs) <= 0.0525


def test_a_burst_of_bids_before_the_first_win_raises_no_alert(tmp_path):
    rng = random.Random(1)
    with SimulatedService(tmp_path, SHORT_TIMEOUT_CONFIG + "[budgets.c]\namount = 10000") as service:
        for _ in range(6):
            bids = [service.request_bid(2.4, campaign="c", current_bid=1.5) for _ in range(800)]
            service.advance_clock(1)
            for bid in bids:
                if bid["price"] and rng.random() < 0.4:
                    service.send_notice("win", bid["id"])
        service.advance_clock(10)
        assert service.get_stats()["budgets"]["c"]["unreported"] == 0
