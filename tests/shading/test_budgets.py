from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from shading.markets import generate_auctions, replay_auctions, slice_auctions

from bidshade import Budget, InputError, Shader

DAY_SECONDS = 86_400.0
# Pacing does not lower bids this late in the period.
END_OF_DAY = DAY_SECONDS - 1.0


def create_budgeted_shader(amount=0.005, **settings):
    """Return a shader with a budget for campaign "c". The default amount covers 2.5 bids of 2.00 CPM."""
    return Shader("unshaded", budgets={"c": Budget(amount, **settings)})


def compute_spend(rows):
    return rows["price"] * rows["won"] / 1000


def bid_at_time(shader, time, value=2.0):
    return shader.bid(value, campaign="c", timestamp=time)


def test_bids_are_fully_reserved_before_first_win():
    shader = create_budgeted_shader()
    bids = [bid_at_time(shader, END_OF_DAY) for _ in range(4)]
    assert [bid.price for bid in bids] == [2.0, 2.0, 1.0, None]
    for _ in range(2):
        shader.observe(bids[1], False)
    assert shader.spending("c") == pytest.approx({"limit": 0.005, "spent": 0, "held": 0.003})
    assert bid_at_time(shader, END_OF_DAY).price == 2.0


def test_second_price_win_is_charged_paid_price():
    shader = create_budgeted_shader()
    bid = shader.bid(2.0, campaign="c", timestamp=END_OF_DAY, auction="second-price")
    shader.observe(bid, True, paid=0.5)
    assert shader.spending("c") == {"limit": 0.005, "spent": 0.0005, "held": 0}


@pytest.mark.parametrize("offset_seconds", [2_400, 365 * DAY_SECONDS])
def test_future_timestamp_outlier_does_not_block_later_bids(offset_seconds, tmp_path):
    size, shader = 20_000, Shader(budgets={"c": Budget(2.0, period=3_600)})
    auctions = generate_auctions(size) | {"timestamp": np.arange(size) * 3_600 / size, "campaign": np.full(size, "c")}
    auctions["timestamp"][9_999] += offset_seconds
    first_half = replay_auctions(shader, slice_auctions(auctions, 0, 10_000))
    shader.save(tmp_path / "model")
    rows = np.concatenate(
        [first_half, replay_auctions(Shader.load(tmp_path / "model"), slice_auctions(auctions, 10_000))]
    )
    assert compute_spend(rows).sum() == pytest.approx(2.0, rel=0.01)


@pytest.mark.parametrize("campaign", ["C", " c "])
def test_campaign_lookup_ignores_case_and_spaces(campaign):
    shader = create_budgeted_shader(0)
    assert shader.bid(2.0, campaign=campaign).price is None
    assert np.isnan(shader.bid_many([2.0], campaign=[campaign]).prices).all()


def test_plan_follows_office_hours_traffic():
    size, shader = 20_000, Shader(budgets={"c": Budget(1.0)})
    days, hours = np.divmod(np.arange(size), size // 2)
    times = days * DAY_SECONDS + 3_600 * (9 + 8 * hours / (size // 2))
    rows = replay_auctions(shader, generate_auctions(size) | {"timestamp": times, "campaign": np.full(size, "c")})
    spend = np.cumsum(compute_spend(rows)[days == 1])
    assert 0.98 <= spend[-1] <= 1.001
    assert spend[size // 4] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("day", [(2026, 3, 8), (2026, 3, 9), (2026, 11, 1), (2026, 11, 2)])
def test_period_ends_at_local_midnight_across_dst_change(day):
    midnight = datetime(*day, tzinfo=ZoneInfo("America/New_York")).timestamp()
    shader = create_budgeted_shader(timezone="America/New_York")
    shader.observe(bid_at_time(shader, midnight - 2), True)
    assert (shader.spending("c")["spent"], shader.budget_status("c")["period_end"]) == (0.002, midnight)
    bid_at_time(shader, midnight + 2, value=0)
    assert (shader.spending("c")["spent"], shader.budget_status("c")["period_start"]) == (0, midnight)


def test_spend_resets_each_period_and_late_win_is_charged_to_bid_period():
    shader = create_budgeted_shader()
    first_bid, second_bid = bid_at_time(shader, END_OF_DAY), bid_at_time(shader, END_OF_DAY)
    shader.observe(first_bid, True)
    assert bid_at_time(shader, DAY_SECONDS + END_OF_DAY).price == 2.0
    shader.observe(second_bid, True)
    assert shader.spending("c") == {"limit": 0.005, "spent": 0, "held": 0.002}
    assert bid_at_time(shader, END_OF_DAY).price == 1.0  # the remainder of the first period


@pytest.mark.parametrize("delay", [0, 200])
@pytest.mark.parametrize("amount", [2.0, 8.0])
@pytest.mark.parametrize("policy", ["landscape", "unshaded", "ts"])
def test_budget_is_spent_fully_and_evenly(policy, amount, delay):
    size, shader = 30_000, Shader(policy, budgets={"c": Budget(amount)})
    auctions = generate_auctions(size) | {
        "timestamp": np.arange(size) * DAY_SECONDS / size,
        "campaign": np.full(size, "c"),
    }
    rows = replay_auctions(shader, auctions, delay, report_min_to_win=False)
    spend = np.cumsum(compute_spend(rows)) / amount
    assert 0.98 <= spend[-1] <= 1 + 1e-9
    assert np.abs(spend - np.arange(size) / size).max() < (0.1 if delay else 0.03)


def test_campaigns_without_budget_are_unlimited():
    shader = create_budgeted_shader(0)
    assert bid_at_time(shader, END_OF_DAY).price is None
    prices = shader.bid_many([2.0] * 3, campaign=["c", "other", None], timestamp=END_OF_DAY).prices
    assert np.nan_to_num(prices).tolist() == [0, 2.0, 2.0]


def test_candidate_spends_budget_of_its_campaign():
    shader = create_budgeted_shader()
    shader.bid(candidates=[{"cpm": 2.0, "campaign": "c"}], timestamp=END_OF_DAY)
    assert shader.spending("c")["held"] == 0.002


def test_spend_and_reservations_survive_reload_and_amount_change(tmp_path):
    shader = create_budgeted_shader()
    shader.observe(bid_at_time(shader, END_OF_DAY), True)
    bid_at_time(shader, END_OF_DAY, 1.0)
    shader.save(tmp_path / "model")
    shader = Shader.load(tmp_path / "model")
    shader.set_budget("c", Budget(0.5))
    assert shader.spending("c") == {"limit": 0.5, "spent": 0.002, "held": 0.001}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Shader(budgets={"c": Budget(1), "C": Budget(2)}), "only in case"),
        (lambda: Budget(-1), "amount"),
        (lambda: Budget(float("nan")), "amount"),
        (lambda: Budget(1, period=0), "period"),
        (lambda: create_budgeted_shader().set_budget("c", Budget(1, period=60)), "only a budget's amount"),
        (lambda: create_budgeted_shader().spending("other"), "no budget"),
        (lambda: Shader("unshaded").observe(bid_at_time(create_budgeted_shader(), END_OF_DAY), True), "other budgets"),
    ],
)
def test_invalid_budget_use_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_goal_without_amount_has_infinite_limit():
    assert Shader(budgets={"c": Budget(goal="roas=2")}).spending("c")["limit"] == float("inf")


def test_outage_of_some_exchanges_is_detected_among_many():
    size, shader, billed = 30_000, Shader(budgets={"c": Budget(6.0, period=3_600)}), 0.0
    for index, price_to_beat in enumerate(generate_auctions(size)["price_to_beat"].tolist()):
        bid = shader.bid(2.4, features={"exchange": index % 24}, timestamp=index * 3_600 / size, campaign="c")
        won = (bid.price or 0) >= price_to_beat
        billed += won * (bid.price or 0) / 1000
        if index < size / 4 or index % 24 >= 6:
            shader.observe(bid, won)
    assert billed <= 1.05 * 6 and shader.budget_status("c")["wins_unreported"]


def simulate_daily_spend(*weeks):
    """Return the last week's daily spend, as fractions of the weekly budget.

    Each of `weeks` lists seven daily auction counts, in thousands.
    """
    counts = 1_000 * np.ravel(weeks)
    times = DAY_SECONDS * np.concatenate([day + np.arange(count) / max(count, 1) for day, count in enumerate(counts)])
    shader, size = Shader(budgets={"c": Budget(2.0, period=7 * DAY_SECONDS)}), len(times)
    spend = compute_spend(
        replay_auctions(shader, generate_auctions(size) | {"timestamp": times, "campaign": np.full(size, "c")})
    )
    return np.bincount((times // DAY_SECONDS).astype(int), spend, len(counts))[-7:] / 2


def test_plan_follows_weekday_only_traffic():
    spend = simulate_daily_spend(*[[4, 4, 4, 4, 4, 0, 0]] * 3)
    assert 0.98 <= spend.sum() <= 1.001
    assert spend[:5] == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("atypical_week", [[1, 0, 0, 0, 0, 0, 0], [3, 3, 3, 3, 0, 0, 0], [3, 3, 3, 3, 3, 3, 9]])
def test_atypical_week_has_small_effect_on_plan(atypical_week):
    typical_week = [3] * 7
    for weeks in (
        [atypical_week, typical_week],
        [atypical_week, typical_week, typical_week],
        [typical_week, atypical_week, typical_week],
    ):
        spend = simulate_daily_spend(*weeks)
        assert 0.98 <= spend.sum() <= 1.001
        assert spend == pytest.approx(1 / 7, abs=0.05)
