"""The control is the buyer's current bid, and a saving compares only concurrent traffic."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from simulated_service import MIDNIGHT_TIMESTAMP, SimulatedService

import bidshade

SHORT_TIMEOUT_CONFIG = "[exchanges.default]\ntimeout = 2\n"


def format_arms_config(**policies):
    return "[arms]\n" + "".join(f'{name} = {{ policy = "{policy}" }}\n' for name, policy in policies.items())


def simulate_auctions(service, count, price=1.0, seed=0, send_wins=True, step_seconds=0.01, **body):
    """Simulate a buyer whose current bid is 0.7 of the value, and return the true result of each auction."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        value, market_price = round(rng.uniform(2, 3), 2), price * rng.lognormvariate(0, 0.35)
        bid = service.request_bid(value, **{"current_bid": 0.7 * value} | body)
        won = (bid["price"] or 0) >= market_price
        if won and send_wins:
            service.send_notice("win", bid["id"])
        rows.append(bid | {"value": value, "won": won, "market_price": market_price})
        service.advance_clock(step_seconds)
    auctions = pd.DataFrame(rows)
    return auctions.assign(surplus=(auctions.value - auctions.price.fillna(0)) * auctions.won / 1000)


@pytest.mark.parametrize(
    "config", ['[rollout]\nmode = "shadow"', '[rollout]\nmode = "off"', "[rollout]\nshare = 0", "holdout = 1"]
)
def test_control_returns_the_current_bid_unchanged(tmp_path, config):
    with SimulatedService(tmp_path, config) as service:
        for current_bid in (1.6789, 0.004, 2.9):  # off the tick, under the floor, and over the value
            assert service.request_bid(2.4, floor=0.3, current_bid=current_bid)["price"] == current_bid
            assert service.request_bid(2.4, current_bid=current_bid, auction="second-price")["price"] == current_bid
        assert service.request_bid(2.4, current_bid=0)["price"] is None
        assert service.request_bid(2.4)["price"] == 2.4


def test_budget_throttles_current_bids_without_lowering_them(tmp_path):
    with SimulatedService(
        tmp_path, '[rollout]\nmode = "off"\n[budgets.c]\namount = 1\nperiod = 3600\n' + SHORT_TIMEOUT_CONFIG
    ) as service:
        auctions = simulate_auctions(service, 7_190, step_seconds=0.5, campaign="c")
    assert np.allclose(auctions.price.dropna(), 0.7 * auctions.value[auctions.price.notna()])
    assert (auctions.price * auctions.won).sum() / 1000 == pytest.approx(0.995, abs=0.015)


@pytest.mark.parametrize(
    ("mode", "request_fields", "value"),
    [
        ("shadow", {}, 9.87),
        ("off", {}, 9.87),
        ("shade", {"at": 2}, 9.87),
        ("shade", {"test": 1}, 9.87),
        ("shade", {}, "9.87x"),
    ],
)
def test_openrtb_control_keeps_the_price_and_strips_the_value(tmp_path, mode, request_fields, value):
    bid = {"id": "1", "impid": "1", "price": 1.6789, "ext": {"own": 1, "bidshade": {"value": value}}}
    request = {"id": "r", "at": 1, "cur": ["EUR"], "imp": [{"id": "1"}]} | request_fields
    response = {"id": "r", "cur": "EUR", "seatbid": [{"bid": [bid]}]}
    with SimulatedService(tmp_path, f'[rates]\nEUR = 0.92\n[rollout]\nmode = "{mode}"') as service:
        reply = service.post("/v1/openrtb", request=request, response=response)
    (returned_bid,) = reply["seatbid"][0]["bid"]
    assert (returned_bid["price"], returned_bid["ext"]["own"]) == (1.6789, 1) and "9.87" not in json.dumps(reply)


def test_saving_is_measured_against_the_current_bid_overall_and_by_segment(tmp_path):
    with SimulatedService(
        tmp_path, "holdout = 0.3\n" + format_arms_config(low="fixed-ratio:ratio=0.5") + SHORT_TIMEOUT_CONFIG
    ) as service:
        auctions = simulate_auctions(service, 4_000, exchange="adx", campaign="spring")
        service.request_bid(5_000.0, current_bid=1.0)
        service.send_notice("win", service.request_bid(9_000.0, current_bid=1.0)["id"])  # an outlier
        stats = service.get_stats()
    treatment, holdout = (auctions[auctions.arm == arm] for arm in ("low", "holdout"))
    gain, saving = treatment.surplus.mean() - holdout.surplus.mean(), stats["saving"]
    assert saving["total"] == pytest.approx(gain * len(treatment), rel=1e-5)
    assert saving["holdout_cost"] == pytest.approx(gain * len(holdout), rel=1e-5)
    assert (saving["verdict"], saving["current_bid_share"], saving["from"]) == ("better", 1, MIDNIGHT_TIMESTAMP)
    for segment in (stats["campaigns"]["spring"], stats["exchanges"][0]):
        assert segment["saving"]["total"] == pytest.approx(saving["total"])


def test_an_added_arm_is_not_compared_with_another_periods_holdout(tmp_path):
    with SimulatedService(
        tmp_path, "holdout = 0.3\n" + format_arms_config(old="fixed-ratio:ratio=0.5") + SHORT_TIMEOUT_CONFIG
    ) as service:
        simulate_auctions(service, 3_000)
        retired_saving = service.get_stats()["saving"]["total"]
    arms_config = format_arms_config(same="control", good="fixed-ratio:ratio=0.3")
    with SimulatedService(
        tmp_path, "holdout = 0.2\n" + arms_config + SHORT_TIMEOUT_CONFIG, MIDNIGHT_TIMESTAMP + 100
    ) as service:
        simulate_auctions(service, 3_000, price=0.4, seed=1)
        stats = service.get_stats()
    savings = {arm: stats["arms"][arm]["saving"] for arm in ("old", "same", "good")}
    assert savings["same"]["cpm_cut"] == pytest.approx(0, abs=0.02) and savings["same"]["verdict"] is None
    assert savings["old"]["total"] == pytest.approx(retired_saving)
    assert stats["saving"]["total"] == pytest.approx(sum(saving["total"] for saving in savings.values()))
    assert [(pair["arm"], pair["against"], pair["verdict"]) for pair in stats["arm_comparisons"]] == [
        ("same", "good", "worse")
    ]


def test_auctions_during_a_feedback_outage_are_unknown_and_excluded_from_rates(tmp_path):
    with SimulatedService(tmp_path, "holdout = 1\n" + SHORT_TIMEOUT_CONFIG) as service:
        auctions = pd.concat([simulate_auctions(service, 1_000, seed=seed, send_wins=seed != 1) for seed in range(3)])
        service.advance_clock(10)
        holdout = service.get_stats()["arms"]["holdout"]
    assert holdout["win_rate"] == pytest.approx(auctions.won.mean(), abs=0.01)
    assert holdout["unknown"] == pytest.approx(1_000, abs=10)


def test_loss_notice_during_a_win_outage_is_counted_once(tmp_path):
    with SimulatedService(tmp_path, "holdout = 1\n" + SHORT_TIMEOUT_CONFIG) as service:
        simulate_auctions(service, 300)
        for index in range(600):
            bid = service.request_bid(2.4, current_bid=1.0)
            if index % 2:
                service.send_notice("loss", bid["id"], loss=102)
            service.advance_clock(0.01)
        service.advance_clock(10)
        holdout = service.get_stats()["arms"]["holdout"]
    assert holdout["unknown"] > 500
    assert holdout["wins"] + holdout["losses"] + holdout["unknown"] == holdout["bids"] == 900


def test_guard_moves_a_worse_arms_traffic_to_the_control_until_a_new_trial(tmp_path):
    config = (
        "holdout = 0.3\n"
        + format_arms_config(bad="unshaded", good="fixed-ratio:ratio=0.5")
        + "[rollout]\nguard = true\n"
    )
    with SimulatedService(tmp_path, config + SHORT_TIMEOUT_CONFIG) as service:
        auctions = simulate_auctions(service, 2_000)[-500:]
        assert set(auctions.arm) == {"good", "holdout", "not-rolled-out"}
        assert np.allclose(auctions.price[auctions.arm != "good"], 0.7 * auctions.value[auctions.arm != "good"])
        assert [(problem["kind"], problem["subject"]) for problem in service.get("/healthz")["problems"]] == [
            ("guard", "bad")
        ]
        service.post("/v1/rollout", trial=1)
        assert "bad" in set(simulate_auctions(service, 50).arm)


def test_exploration_respects_its_cost_limit_and_its_log_supports_an_estimate(tmp_path):
    config = (
        f'bid_log = "{tmp_path}"\n[rollout]\nmode = "shadow"\nexplore = 0.2\nexplore_cost = 0.05\n'
        + SHORT_TIMEOUT_CONFIG
    )
    with SimulatedService(tmp_path, config) as service:
        auctions = simulate_auctions(service, 8_000, price=2.2)  # at this price a higher bid spends far more
        service.advance_clock(10)
    is_explored, current_bids = auctions.arm == "shadow-explored", 0.7 * auctions.value
    assert (
        np.allclose(auctions.price[~is_explored], current_bids[~is_explored])
        and (auctions.price <= auctions.value).all()
    )
    steady_state = slice(2_000, None)
    assert (auctions.price * auctions.won)[steady_state].sum() < 1.08 * (
        current_bids * (current_bids >= auctions.market_price)
    )[steady_state].sum()
    files = sorted(tmp_path.glob("*.parquet"))
    log = pd.concat(map(pd.read_parquet, files))
    assert log.explore_chance.mean() == pytest.approx((log.arm == "shadow-explored").mean(), rel=0.15)
    assert bidshade.replay(files, "fixed-ratio:ratio=0.75").as_json()["results"][0]["estimate"]


def test_a_rollout_can_differ_by_campaign_and_exchange(tmp_path):
    config = 'holdout = 0\n[rollout]\nmode = "shadow"\n[rollout.campaigns.Spring]\nmode = "shade"\n'
    with SimulatedService(tmp_path, config) as service:
        assert [service.request_bid(campaign=name)["arm"] for name in ("spring", "other")] == ["landscape", "shadow"]
        service.post("/v1/rollout", exchanges={"adx": {"mode": "off"}})
        assert service.request_bid(campaign="spring", exchange="adx")["arm"] == "not-rolled-out"
        service.post("/v1/rollout", exchanges={"adx": None}, mode="off")
        assert service.request_bid(campaign="spring")["arm"] == "not-rolled-out"


def test_guard_stops_a_degraded_arm_while_its_total_saving_is_positive(tmp_path):
    for start, ratio, count in ((0, 0.5, 8_000), (100, 0.99, 1_500)):
        config = "holdout = 0.3\n" + format_arms_config(one=f"fixed-ratio:ratio={ratio}") + "[rollout]\nguard = true\n"
        with SimulatedService(tmp_path, config + SHORT_TIMEOUT_CONFIG, MIDNIGHT_TIMESTAMP + start) as service:
            simulate_auctions(service, count)
            stats = service.get_stats()
    assert "one" in stats["guarded"] and stats["saving"]["verdict"] == "better"


def test_bids_on_one_impression_share_the_strictest_rule(tmp_path):
    bids = [
        {"id": name, "impid": "1", "cid": name, "price": price, "ext": {"bidshade": {"value": 2.4}}}
        for name, price in (("a", 1.68), ("b", 1.5))
    ]
    config = "holdout = 0\n" + format_arms_config(low="fixed-ratio:ratio=0.5") + '[rollout.campaigns.b]\nmode = "off"'
    with SimulatedService(tmp_path, config) as service:
        request = {"id": "r", "at": 1, "imp": [{"id": "1"}]}
        reply = service.post("/v1/openrtb", request=request, response={"seatbid": [{"bid": bids}]})
    assert [bid["price"] for bid in reply["seatbid"][0]["bid"]] == [1.68, 1.5]
