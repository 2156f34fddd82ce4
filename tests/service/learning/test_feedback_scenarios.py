"""Training and recorded spend when notices are late, missing, or split into win and billing notices."""

import heapq

import numpy as np
import pytest
from simulated_service import SimulatedService

NO_HOLDOUT_CONFIG = "holdout = 0\n"


def simulate_traffic(service, resolve_auction, auction_count=12_000, seconds=1_200, spread=0.4, level=0.9):
    """Run auctions against lognormal market prices with median `level` and log standard deviation `spread`.

    `resolve_auction(price, market_price, rng)` returns whether the ad is served, and a list of (delay, kind, query)
    notices. Return the true surplus per auction and the fraction served, over the last third of the auctions.
    """
    rng, notice_heap, start, results = np.random.default_rng(0), [], service.now, []
    for index in range(auction_count):
        now = start + index * seconds / auction_count
        while notice_heap and notice_heap[0][0] <= now:
            send_time, _, kind, bid_id, query = heapq.heappop(notice_heap)
            service.wait_until(send_time)
            service.send_notice(kind, bid_id, **query)
        service.wait_until(now)
        bid = service.request_bid(2.4)
        is_served, notices = resolve_auction(bid["price"] or 0, level * rng.lognormal(0, spread), rng)
        for order, (delay, kind, query) in enumerate(notices if bid["id"] else ()):
            heapq.heappush(notice_heap, (now + delay, (index, order), kind, bid["id"], query))
        results.append((is_served * (2.4 - (bid["price"] or 0)), is_served))
    return np.mean(results[-auction_count // 3 :], axis=0)


def simulate_service(directory, config, resolve_auction, **market):
    directory.mkdir()
    with SimulatedService(directory, config) as service:
        return simulate_traffic(service, resolve_auction, **market)


def create_delayed_wins(delay, late_fraction=1.0):
    """Return a `resolve_auction` function that sends `late_fraction` of win notices after `delay` s, and no losses."""

    def resolve_auction(price, market_price, rng):
        notice_delay = delay if rng.random() < late_fraction else 1
        return price >= market_price, [(notice_delay, "win", {})] * int(price >= market_price)

    return resolve_auction


def test_two_minute_win_delay_preserves_surplus(tmp_path):
    baseline_surplus, delayed_surplus = (
        simulate_service(tmp_path / str(delay), NO_HOLDOUT_CONFIG, create_delayed_wins(delay))[0] for delay in (1, 120)
    )
    assert delayed_surplus > 0.95 * baseline_surplus


def test_win_rate_target_is_met_when_some_wins_are_late(tmp_path):
    _, rate = simulate_service(
        tmp_path / "a", 'policy = "landscape:win_rate=0.5"\n' + NO_HOLDOUT_CONFIG, create_delayed_wins(120, 0.3)
    )
    assert rate == pytest.approx(0.5, abs=0.025)


def test_minority_of_very_late_wins_preserves_surplus(tmp_path):
    baseline_surplus, delayed_surplus = (
        simulate_service(tmp_path / str(delay), NO_HOLDOUT_CONFIG, create_delayed_wins(delay, 0.2), seconds=1_800)[0]
        for delay in (1, 900)
    )
    assert delayed_surplus > 0.95 * baseline_surplus


def test_model_trains_on_billing_notices_when_a_second_auction_follows(tmp_path):
    def create_two_stage_auction(sends_nurl):
        def resolve_auction(price, market_price, rng):
            min_to_win = 0.5 * rng.lognormal(0, 0.4)
            is_served = price >= max(min_to_win, market_price)
            notices = [(0.1, "win", {"min_to_win": min_to_win})] * int(sends_nurl and price >= min_to_win)
            return is_served, notices + [(2, "billing", {})] * int(is_served)

        return resolve_auction

    billing_only_surplus, two_notice_surplus = (
        simulate_service(tmp_path / str(nurl), NO_HOLDOUT_CONFIG, create_two_stage_auction(nurl), level=1.1)[0]
        for nurl in (0, 1)
    )
    assert two_notice_surplus > 0.97 * billing_only_surplus


def test_missing_loss_notices_do_not_trap_model_at_low_bid(tmp_path):
    surplus, _ = simulate_service(tmp_path / "a", NO_HOLDOUT_CONFIG, create_delayed_wins(1), level=0.7, spread=0.1)
    assert surplus > 1.4  # the optimum is 1.49


def test_model_recovers_when_prices_jump_above_all_its_bids(tmp_path):
    with SimulatedService(tmp_path, NO_HOLDOUT_CONFIG) as service:
        simulate_traffic(service, create_delayed_wins(1), auction_count=4_000, seconds=400, level=0.3, spread=0.1)
        surplus, _ = simulate_traffic(service, create_delayed_wins(1), level=1.2, spread=0.1)
        assert surplus > 0.85  # the optimum is 0.97
        assert service.get("/healthz")["status"] == "ok"


def test_sampling_above_max_pending_preserves_surplus(tmp_path):
    baseline_surplus, sampled_surplus = (
        simulate_service(tmp_path / str(limit), f"max_pending = {limit}\n{NO_HOLDOUT_CONFIG}", create_delayed_wins(1))[
            0
        ]
        for limit in (10**6, 100)
    )
    assert sampled_surplus > 0.95 * baseline_surplus


@pytest.fixture
def service(tmp_path):
    with SimulatedService(tmp_path, NO_HOLDOUT_CONFIG) as service:
        yield service


def test_late_billing_notice_within_exp_is_recorded_and_trained_on(tmp_path):
    with SimulatedService(tmp_path, f"horizon = 60\n{NO_HOLDOUT_CONFIG}") as service:
        bid = service.request_bid(exp=360)
        service.advance_clock(240)
        assert service.send_notice("billing", bid["id"]) == 200
        service.advance_clock(400)
        stats = service.get_stats()
    assert (stats["spend"], stats["learned"]) == (pytest.approx(bid["price"] / 1000), {"landscape": 1})


def test_win_after_notice_ttl_raises_alert(tmp_path):
    with SimulatedService(tmp_path, f"horizon = 60\n{NO_HOLDOUT_CONFIG}") as service:
        service.send_notice("win", service.request_bid()["id"])
        bid = service.request_bid()
        service.advance_clock(70)
        assert service.send_notice("win", bid["id"]) == 410
        service.advance_clock(2)
        assert "after the horizon" in service.get("/healthz")["problems"][0]["cause"]


def test_loss_notice_overrides_only_unbilled_win(service):
    for kind in ("win", "billing"):
        bid = service.request_bid()
        service.send_notice(kind, bid["id"])
        service.advance_clock(1)
        service.send_notice("loss", bid["id"], loss=102)
    stats = service.get_stats()
    assert (stats["wins"], stats["losses"], stats["spend"]) == (1, 1, pytest.approx(bid["price"] / 1000))


def test_audit_notice_is_not_trained_on(service):
    service.send_notice("win", service.request_bid()["id"])
    service.send_notice("win", service.request_bid()["id"], price="AUDIT")
    service.advance_clock(40)
    assert (service.get_stats()["learned"], service.get_stats()["losses"]) == ({"landscape": 1}, 0)


def test_late_duplicate_click_or_conversion_counts_once(service):
    bid = service.request_bid(ctr=0.25)
    service.send_notice("win", bid["id"])
    service.now += 2 * 86_400
    for _ in range(2):
        assert service.send_notice("click", bid["id"]) == 200
        service.post("/v1/feedback", id=bid["id"], converted=True)
    arm = service.get_stats()["arms"]["landscape"]
    assert (arm["clicks"], arm["conversions"], arm["expected_clicks"]) == (1, 1, 0.25)


def test_budget_changed_through_api_applies_and_survives_restart(tmp_path):
    with SimulatedService(tmp_path, NO_HOLDOUT_CONFIG) as service:
        assert service.post("/v1/budgets", campaign="c", amount=0)["c"]["limit"] == 0
        assert service.request_bid(campaign="C")["price"] is None
        service.post("/v1/budgets", campaign="C", amount=50, goal="value")
        service.advance_clock(1)
        assert service.request_bid(campaign="c")["price"]
    with SimulatedService(tmp_path, NO_HOLDOUT_CONFIG) as service:
        assert [service.get("/v1/budgets")["c"][name] for name in ("limit", "goal")] == [50, "value"]
        assert service.post("/v1/budgets", campaign="c", remove=True) == {}


def test_roas_target_is_met_across_first_and_second_price_auctions(tmp_path):
    rng, value, spend = np.random.default_rng(0), 0.0, 0.0
    with SimulatedService(
        tmp_path, f'{NO_HOLDOUT_CONFIG}[budgets.c]\ngoal = "roas=3"\n[exchanges.default]\ntimeout = 2'
    ) as service:
        for index in range(12_000):
            service.advance_clock(0.02)
            market_price, is_second_price = round(0.9 * rng.lognormal(0, 0.4), 2), index % 2
            bid = service.request_bid(2.4, campaign="c", auction="second-price" if is_second_price else "first-price")
            if (bid["price"] or 0) >= market_price:
                paid = market_price if is_second_price else bid["price"]
                value, spend = value + 2.4, spend + paid
                service.post("/v1/feedback", id=bid["id"], won=True, paid=paid)
    assert value / spend == pytest.approx(3, rel=0.02)


@pytest.mark.parametrize(("setting", "win_count"), [("", 200), ("billing = false", 200), ("billing = true", 100)])
def test_only_the_billing_setting_removes_unbilled_wins(tmp_path, setting, win_count):
    config = f'policy = "fixed-ratio:ratio=0.5"\n{NO_HOLDOUT_CONFIG}[budgets.c]\namount = 1000\n'
    config += f"[exchanges.default]\n{setting}"
    with SimulatedService(tmp_path, config) as service:
        for index in range(200):
            bid = service.request_bid(2.0, campaign="c")
            service.send_notice("win", bid["id"])
            if index % 2:
                service.send_notice("billing", bid["id"])
            service.advance_clock(2)
        service.advance_clock(60)
        stats = service.get_stats()
    assert (stats["wins"], stats["spend"]) == (win_count, pytest.approx(win_count / 1000))
    assert stats["budgets"]["c"]["spent"] == pytest.approx(win_count / 1000)


def test_wins_after_budget_removal_are_still_charged(tmp_path):
    with SimulatedService(tmp_path, f'policy = "fixed-ratio:ratio=0.5"\n{NO_HOLDOUT_CONFIG}') as service:
        service.post("/v1/budgets", campaign="c", amount=100)
        bids = [service.request_bid(2.0, campaign="c") for _ in range(10)]
        service.post("/v1/budgets", campaign="c", remove=True)
        service.advance_clock(2)
    with SimulatedService(tmp_path, service.config, service.now) as service:
        for bid in bids:
            service.send_notice("win", bid["id"])
        service.advance_clock(2)
        budget = service.post("/v1/budgets", campaign="c", amount=100)["c"]
    assert (budget["spent"], budget["held"]) == (0.01, 0)


def test_newly_tracked_placement_is_not_credited_with_wins_of_earlier_bids(service):
    for index in range(2_000):
        service.request_bid(placement=f"p{index // 2}")
    early_bids = [service.request_bid(placement="new") for _ in range(50)]
    service.advance_clock(15)
    service.request_bid(placement="new")
    for bid in early_bids[:5]:
        service.send_notice("win", bid["id"])
    rows = {
        row["placement"]: row["arms"]["landscape"] for row in service.get("/v1/stats", placements=2_000)["placements"]
    }
    assert [(rows[name]["auctions"], rows[name]["wins"]) for name in ("new", "(other)")] == [(1, 0), (250, 5)]
