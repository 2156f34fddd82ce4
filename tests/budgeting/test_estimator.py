"""The bucketed spend estimate against a reference implementation that stores every bid."""

import numpy as np
import pytest

from bidshade import Budget, Shader
from bidshade.budgeting.buckets import MAX_BUCKET_COUNT
from bidshade.shading.runtime.runner import get_runner

DAY_SECONDS = 86_400.0


def compute_reference_estimate(times, prices, values, is_confirmed, now, delay):
    """Return the estimate of docs/budgets.md, for a constant `delay`, no loss notices, and bids in time order."""

    def find_window(stop, win_count):
        win_indices = np.flatnonzero(is_confirmed[:stop])
        return slice(win_indices[-win_count] if len(win_indices) >= win_count else 0, stop)

    def get_level(window):
        return prices[window].sum() / values[window].sum()

    costs, mature_count = prices * is_confirmed, np.searchsorted(times, now - 1.22 * delay)
    mature_start = min(find_window(mature_count, 100).start, np.searchsorted(times, now - 2.44 * delay))
    mature, immature = slice(mature_start, mature_count), slice(mature_count, None)
    prior = 2 * prices[mature].mean()
    ratios, stop = ([((costs[mature].sum() + prior) / (prices[mature].sum() + prior), get_level(mature))], len(times))
    while stop > mature_count:
        window = find_window(stop, 60)
        lower_bound = costs[window].sum() / prices[window].sum() * (1 - is_confirmed[window].sum() ** -0.5)
        ratios, stop = [*ratios, (lower_bound, get_level(window))], window.start
    expected = np.zeros(len(times))
    for level in np.unique((prices / values)[immature].round(1)):
        is_at_level = ((prices / values).round(1) == level) & (np.arange(len(times)) >= mature_count)
        rises = [(ratio, get_level(is_at_level) / window_level) for ratio, window_level in ratios]
        ratio = max(ratio * rise ** (2.5 if rise > 1 else 1.5) for ratio, rise in rises)
        expected[is_at_level] = min(ratio, 1) * prices[is_at_level]
    return max(expected.sum() - costs[immature].sum(), expected[times > now - delay].sum())


def simulate_bids(seed, delay, win_rate, late_pace=1.0, bid_count=20_000):
    """Bid under a non-binding budget, so that `late_pace` alone sets the bid level of the last `1.2 * delay` seconds.

    Wins are evenly spaced, so the result hardly depends on the bid at which a window ends.
    """
    rng, shader = np.random.default_rng(seed), Shader("fixed-ratio", budgets={"c": Budget(1e3)})
    times, values = np.arange(bid_count) * DAY_SECONDS / 2 / bid_count, rng.uniform(1, 3, bid_count).round(2)
    is_won, lag, bids = (np.diff(np.floor(np.arange(bid_count + 1) * win_rate)) > 0, round(delay / times[1]), [])
    for index, (time, value) in enumerate(zip(times.tolist(), values.tolist(), strict=True)):
        pace = 0.8 * (late_pace if time > times[-1] - 1.2 * delay else 1.0)
        bids.append(shader.bid(value, timestamp=time, campaign="c", pace=pace))
        if index >= lag and is_won[index - lag]:
            shader.observe(bids[index - lag], True)
    is_won[bid_count - lag :] = False
    return shader, times, np.array([bid.price for bid in bids]) / 1000, values / 1000, is_won


@pytest.mark.parametrize("late_pace", [0.8, 1.0, 1.2])
@pytest.mark.parametrize(("seed", "delay", "win_rate"), [(0, 1_800, 0.1), (1, 3_600, 0.3), (2, 900, 0.6)])
def test_estimate_matches_reference_implementation(seed, delay, win_rate, late_pace):
    shader, times, prices, values, is_confirmed = simulate_bids(seed, delay, win_rate, late_pace)
    status = shader.budget_status("c")
    expected = compute_reference_estimate(times, prices, values, is_confirmed, times[-1], delay)
    assert status["confirmed"] == pytest.approx(prices[is_confirmed].sum())
    assert status["estimated"] == pytest.approx(expected, rel=0.12)  # each age threshold falls inside a bucket
    assert status["exchanges"][""]["notice_delay"] == pytest.approx(delay, abs=3)


def test_bucket_merges_preserve_sums_and_order():
    shader, times, prices, _, is_confirmed = simulate_bids(0, 600, 0.2)
    exchange = get_runner(shader).arrays.exchange_spend[0, 0]
    buckets = exchange["buckets"][: exchange["bucket_count"]]
    assert len(buckets) == MAX_BUCKET_COUNT and (buckets["start"][1:] > buckets["end"][:-1]).all()
    for bucket in buckets:
        is_inside = (times >= bucket["start"]) & (times <= bucket["end"])
        assert (bucket["bid_count"], bucket["win_count"]) == (is_inside.sum(), is_confirmed[is_inside].sum())
        assert bucket["cost"] == pytest.approx(1e5 * prices[is_inside & is_confirmed].sum())
    assert buckets["bid_count"].sum() == len(times)
