"""The hard limit, carry-over and flights."""

import heapq
from datetime import UTC, datetime

import numpy as np
import pytest

from bidshade import Budget, InputError, Shader

HOUR_SECONDS, DAY_SECONDS = 3_600.0, 86_400.0


@pytest.mark.parametrize("seed", range(25))
def test_confirmed_spend_plus_exposure_never_exceeds_hard_limit(seed):
    """The win rate changes at random, and may jump to 100% while win notices are in flight."""
    rng = np.random.default_rng(seed)
    max_overspend, amount = rng.choice([0, 0.1, 1]), rng.choice([0.05, 0.5, 2])
    delays, has_loss_notices = rng.choice([1, 60, 600, 1_500], rng.integers(1, 4)), rng.random() < 0.3
    shader = Shader("unshaded", budgets={"c": Budget(amount, HOUR_SECONDS, max_overspend=max_overspend, goal="value")})
    times, win_rates = np.sort(rng.uniform(0, 3 * HOUR_SECONDS, 9_000)), rng.choice([0.02, 0.1, 1.0], 9)
    notices, confirmed, billed, open_prices = [], np.zeros(3), np.zeros(3), {}
    for index, time in enumerate(times.tolist()):
        while notices and notices[0][0] <= time:
            _, bid_index, bid, won = heapq.heappop(notices)
            shader.observe(bid, won)
            confirmed[int(times[bid_index] // HOUR_SECONDS)] += open_prices.pop(bid_index)[0] * won
        exchange, period = int(rng.integers(len(delays))), int(time // HOUR_SECONDS)
        bid = shader.bid(rng.uniform(1, 3), None, 0.0, {"exchange": exchange}, time, "c")
        if not bid.price:
            continue
        won, open_prices[index] = rng.random() < win_rates[int(time // 1_200)], (bid.price / 1000, exchange)
        billed[period] += won * bid.price / 1000
        if won or has_loss_notices:
            heapq.heappush(notices, (time + delays[exchange], index, bid, won))
        if index % 5 == 0:
            exchanges = shader.budget_status("c")["exchanges"]
            measured_delays = {
                int(name): 1_800 if status["notice_delay"] is None else status["notice_delay"]
                for name, status in exchanges.items()
            }
            exposure = sum(
                price for bid_index, (price, exchange) in open_prices.items()
                if times[bid_index] > max(time - measured_delays[exchange], period * HOUR_SECONDS)
            )  # fmt: skip
            assert confirmed[period] + exposure <= amount * (1 + max_overspend) + 1e-9
    assert billed.sum() > 0.02 * amount


def win_until_declined(shader, time):
    """Win every bid at `time` until one is declined, and return the money spent. The repeats confirm the clock."""
    spent = 0.0
    while (bid := shader.bid(2.0, timestamp=time, campaign="c")).price:
        shader.observe(bid, True)
        spent += bid.price / 1000
    return spent


def test_overspend_carries_over_and_underspend_does_not():
    shader = Shader("unshaded", budgets={"c": Budget(0.1)})
    assert win_until_declined(shader, DAY_SECONDS - 1) == pytest.approx(0.1)
    shader.reconcile_spend("c", 0.25, DAY_SECONDS)
    assert win_until_declined(shader, 2 * DAY_SECONDS - 1) == 0
    assert [shader.budget_status("c")[name] for name in ("carried_over", "held_back")] == [0.15, "carry_over"]
    assert win_until_declined(shader, 3 * DAY_SECONDS - 1) == pytest.approx(0.05)
    assert win_until_declined(shader, 5 * DAY_SECONDS - 1) == pytest.approx(0.1)


def test_lowering_amount_to_zero_causes_no_carry_over():
    shader = Shader("unshaded", budgets={"c": Budget(0.1)})
    win_until_declined(shader, DAY_SECONDS - 2)
    shader.set_budget("c", Budget(0))
    assert win_until_declined(shader, DAY_SECONDS - 1) == 0
    shader.set_budget("c", Budget(0.1))
    assert win_until_declined(shader, 2 * DAY_SECONDS - 1) == pytest.approx(0.1)


def test_large_overspend_carries_over_beyond_retained_periods():
    shader = Shader("unshaded", budgets={"c": Budget(0.1)})
    win_until_declined(shader, DAY_SECONDS - 1)
    shader.reconcile_spend("c", 0.85, DAY_SECONDS)
    spent = []
    for day in range(2, 11):
        shader.bid(0.0, timestamp=day * DAY_SECONDS - 2, campaign="c")
        spent.append(win_until_declined(shader, day * DAY_SECONDS - 1))
    assert spent == pytest.approx([0] * 7 + [0.05, 0.1])


@pytest.mark.parametrize("policy", ["landscape", "control"])
def test_flight_spends_amount_between_start_and_end(policy):
    start, end = 7 * DAY_SECONDS, 12 * DAY_SECONDS
    shader = Shader(policy, budgets={"c": Budget(1.0, 7 * DAY_SECONDS, start, end=end)})
    times, spend, reasons = np.arange(0, 21 * DAY_SECONDS, 60), [], set()
    for time in times.tolist():
        bid = shader.bid(2.0, timestamp=time, campaign="c", current_bid=1.5)
        won = (bid.price or 0) >= 0.2 + time % 7 / 7
        shader.observe(bid, won)
        spend.append(won * (bid.price or 0) / 1000)
        assert bid.price is None or start <= time < end
        reasons |= {shader.budget_status("c")["held_back"]} if time % DAY_SECONDS == 0 else set()
    assert sum(spend) == pytest.approx(1, abs=0.01)
    assert sum(spend[: int(9.5 * DAY_SECONDS / 60)]) == pytest.approx(0.5, abs=0.05)
    assert {"not_started", "ended"} <= reasons
    assert np.isnan(shader.bid_many([2.0], timestamp=end, campaign="c").prices).all()


def test_naive_dates_use_budget_timezone():
    budget = Budget(1.0, start="2027-03-01", end="2027-03-02", timezone="America/New_York")
    assert (budget.start, budget.end) == tuple(datetime(2027, 3, day, 5, tzinfo=UTC).timestamp() for day in (1, 2))


def test_flight_accepts_dates_and_can_be_extended():
    budget = Budget(1.0, start="2027-03-01", end=datetime(2027, 3, 8, tzinfo=UTC))
    shader = Shader(budgets={"c": budget})
    assert shader.bid(2.0, timestamp="2027-03-08T12:00", campaign="c").price is None
    shader.set_budget("c", Budget(1.0, start="2027-03-01", end="2027-03-09"))
    assert shader.bid(2.0, timestamp="2027-03-08T12:00", campaign="c").price


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start": 5, "end": 5}, "end must be after"),
        ({"end": "soon"}, "end must be a"),
        ({"max_overspend": -1}, "max_overspend"),
    ],
)
def test_invalid_setting_is_rejected_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        Budget(1.0, **settings)
