"""min_bid, max_bid, max_shade and submitted_price, through every interface of the library."""

import math
import random
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
from exchange_simulator import LibraryBuyer, Scenario, run_scenario

import bidshade
from bidshade import Budget, Buyer, InputError, Limits, Offer, Router, Shader

HALF_RATIO = "fixed-ratio:ratio=0.5"


@pytest.mark.parametrize(
    ("arguments", "price", "binding_limit"),
    [
        ({}, 1.2, None),
        ({"min_bid": 0.5, "max_bid": 2.0, "max_shade": 0.6}, 1.2, None),
        ({"min_bid": 1.501}, 1.51, "min_bid"),
        ({"min_bid": 9.0}, 2.4, "min_bid"),
        ({"max_bid": 0.999}, 0.99, "max_bid"),
        ({"max_bid": 0.5, "floor": 0.6}, None, "max_bid"),
        ({"max_bid": 0}, None, "max_bid"),
        ({"max_shade": 0.3}, 1.68, "max_shade"),
        ({"max_shade": 0}, 2.4, "max_shade"),
        ({"max_shade": 0.25, "current_bid": 2.0}, 1.5, "max_shade"),
        ({"max_shade": 0.1, "current_bid": 5.0}, 2.4, "max_shade"),
        ({"max_shade": 0.1, "max_bid": 2.0}, 2.0, "max_bid"),
        ({"min_bid": 1.0, "pace": 0.25}, None, "pace"),
        ({"pace": 0.5}, 0.6, "pace"),
        ({"floor": 1.5}, 1.5, "floor"),
        ({"floor": 3.0, "min_bid": 1.0}, None, "floor"),
        ({"auction": "second-price"}, 2.4, "value"),
        ({"auction": "second-price", "current_bid": 1.234, "max_bid": 2.0}, 1.234, None),
        ({"auction": "second-price", "current_bid": 3.0, "max_bid": 2.0}, 2.0, "max_bid"),
    ],
    ids=str,
)
def test_limits_set_price_and_binding_limit(arguments, price, binding_limit):
    bid = Shader(HALF_RATIO).bid(2.4, **arguments)
    assert (bid.price, bid.binding_limit) == (price, binding_limit)


@pytest.mark.parametrize("policy", ["landscape", "control", HALF_RATIO])
def test_limited_price_equals_clamped_free_price_in_single_and_batch_calls(policy):
    rng, free_shader, shader, rows, prices = random.Random(0), Shader(policy), Shader(policy), [], []
    for _ in range(2_000):
        value, floor, current_bid, min_bid, max_bid = (rng.randrange(1, 300) for _ in range(5))
        (min_bid, max_bid), max_shade = sorted((min_bid, max_bid)), Fraction(rng.randrange(101), 100)
        auction = {"floor": floor // 3 / 100, "current_bid": current_bid / 100}
        limits = {"min_bid": min_bid / 100, "max_bid": max_bid / 100, "max_shade": float(max_shade)}
        expected = free_shader.bid(value / 100, **auction).price
        if expected is not None:
            lower = min(max(min_bid, math.ceil((1 - max_shade) * current_bid)), value)
            ticks = max(round(expected * 100), lower)
            expected = ticks / 100 if ticks <= max_bid else max_bid / 100 if max_bid >= floor // 3 else None
        prices.append(shader.bid(value / 100, **auction, **limits).price)
        assert prices[-1] == expected
        rows.append({"value": value / 100, **auction, **limits})
    np.testing.assert_array_equal(Shader(policy).bid_many(pa.Table.from_pylist(rows)).prices, np.array(prices, float))


def test_campaign_limits_are_defaults_and_survive_saving(tmp_path):
    Shader(HALF_RATIO, limits={"Spring": Limits(min_bid=0.5, max_bid=1)}).save(tmp_path / "model")
    shader = Shader.load(tmp_path / "model")
    assert [shader.bid(value, campaign=" SPRING").price for value in (0.8, 4.0)] == [0.5, 1.0]
    assert shader.bid(4.0, campaign="spring", max_bid=0.3).price == 0.3
    bids = shader.bid_many([4.0] * 4, campaign=["spring", "spring", "other", None], max_bid=[None, 1.5, None, None])
    assert bids.prices.tolist() == [1.0, 1.5, 2.0, 2.0]
    shader.set_limits("spring", Limits())
    assert shader.bid(4.0, campaign="spring").price == 2.0


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"min_bid": -1.0}, "min_bid must be"),
        ({"max_bid": math.inf}, "max_bid must be finite"),
        ({"max_bid": "2"}, "max_bid must"),
        ({"max_shade": 30}, "max_shade must be .*from 0 to 1"),
        ({"min_bid": 2.0, "max_bid": 1.0}, "min_bid must be at most max_bid, got 2.0 and 1.0"),
    ],
    ids=str,
)
def test_invalid_limits_are_rejected(limits, message):
    shader = Shader(HALF_RATIO)
    for call in (Limits, lambda **limits: shader.bid(2.0, **limits), lambda **limits: shader.bid_many([2.0], **limits)):
        with pytest.raises(InputError, match=message):
            call(**limits)


def test_explanation_names_binding_limit():
    shader = Shader()
    assert shader.explain(shader.bid(2.4, max_bid=0.2)).binding_limit == "max_bid"
    shader.set_budget("spent", Budget(0))
    assert shader.explain(shader.bid(2.4, campaign="spent")).binding_limit == "budget"


def test_buyer_avoids_path_whose_floor_exceeds_max_bid():
    offers = {"high-floor": Offer(5.0, floor=1.1), "low-value": Offer(1.2)}
    buyer = Buyer(Router([*offers]), Shader())
    for _ in range(300):
        purchase = buyer.bid(offers, max_bid=1.0)
        buyer.observe(purchase, purchase.price is not None and purchase.price >= 0.5)
    purchases = [buyer.bid(offers, max_bid=1.0) for _ in range(20)]
    assert all(purchase.exchange == "low-value" and purchase.price <= 1.0 for purchase in purchases)


def test_replay_applies_option_and_campaign_limits_but_not_to_baseline():
    log = pa.table({"value": [4.0] * 4, "market_price": [0.1] * 4, "campaign": ["a", "a", "a", "b"]})
    model = Shader(HALF_RATIO, limits={"a": Limits(max_bid=1.0)})
    for options, spend in (({"max_bid": 1.5}, 6.0), ({"model": model}, 5.0), ({"model": model, "min_bid": 3.0}, 6.0)):
        result = bidshade.replay(log, HALF_RATIO, **options).as_json()
        assert result["results"][0]["spend"] == pytest.approx(spend / 1000)
        assert result["baseline"]["spend"] == pytest.approx(16.0 / 1000)


class AdjustingBuyer(LibraryBuyer):
    """Passes `limits` with each bid, and multiplies the price by `factor` before sending it."""

    def __init__(self, scenario, factor=1.0, **limits):
        super().__init__(scenario)
        self.factor, self.limits = factor, limits

    def place_bid(self, value, placement, exchange, auction):
        bid = self.shader.bid(value, placement, 0.0, {"exchange": exchange}, self.now, "c", **self.limits)
        price = bid.price and round(bid.price * self.factor, 2)
        return price, (bid, price)

    def send_notice(self, token, won, paid):
        self.shader.observe(token[0], won, submitted_price=token[1])


@pytest.mark.parametrize("loss_notices", [True, False])
@pytest.mark.parametrize(
    "adjustment", [{"factor": 1.25}, {"factor": 0.8}, {"min_bid": 1.2}, {"max_shade": 0.4}, {"max_bid": 0.9}], ids=str
)
def test_budget_is_spent_with_limits_or_changed_prices(adjustment, loss_notices):
    scenario = Scenario(budget=0.15, loss_notices=loss_notices)
    buyer = AdjustingBuyer(scenario, **adjustment)
    ledger = run_scenario(buyer, scenario)
    assert 0.97 <= ledger.billed[0] <= 1.02
    assert buyer.get_status()["spent"] == pytest.approx(ledger.billed[0] * scenario.amount, rel=0.01)


@pytest.mark.parametrize("reports_losses", [True, False])
@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_win_curve_is_learned_at_submitted_price(factor, reports_losses):
    shader, rng, submitted_prices = Shader(), random.Random(0), []
    for _ in range(20_000):
        bid = shader.bid(3.0)
        submitted_prices.append(min(round(bid.price * factor, 2), 3.0))
        won = submitted_prices[-1] >= rng.uniform(0.2, 3.0)
        if won or reports_losses:
            shader.observe(bid, won, submitted_price=submitted_prices[-1])
    price = float(np.median(submitted_prices[-2_000:]))
    explanation = shader.explain(shader.bid(3.0, min_bid=price, max_bid=price))
    assert explanation.chance == pytest.approx((price - 0.2) / 2.8, abs=0.04)


def test_batch_of_submitted_prices_equals_single_calls():
    single, batch = (Shader(budgets={"c": Budget(1e6)}) for _ in range(2))
    submitted, won = [1.1, math.nan, 0.0, 3.5, 0.7] * 40, [True, True, False, True, False] * 40
    bids = [single.bid(2.4, campaign="c", timestamp=1.7e9) for _ in won]
    for bid, price, is_win in zip(bids, submitted, won, strict=True):
        single.observe(bid, is_win, submitted_price=None if math.isnan(price) else price)
    batch.observe_many(batch.bid_many([2.4] * len(won), campaign="c", timestamp=1.7e9), won, submitted_price=submitted)
    expected_spend = (40 * (1.1 + 3.5) + sum(bid.price for bid in bids[1::5])) / 1000
    assert single.spending("c")["spent"] == batch.spending("c")["spent"] == pytest.approx(expected_spend)
    assert single.outcome_count == batch.outcome_count == 120  # an unsent bid and one above the value are not learned
    assert single.bid(2.4).price == batch.bid(2.4).price


def test_invalid_submitted_price_is_rejected_and_changes_nothing():
    shader = Shader()
    bid, no_bid = shader.bid(2.4), shader.bid(2.4, floor=3.0)
    for target, arguments, message in (
        (bid, {"submitted_price": -1}, "submitted_price must be"),
        (bid, {"submitted_price": 0}, "above 0 for a win"),
        (bid, {"submitted_price": 0.1, "paid": 0.2}, "paid must be .* at most the bid 0.1"),
        (no_bid, {"submitted_price": 3.0}, "0 if the shader made no bid"),
    ):
        with pytest.raises(InputError, match=message):
            shader.observe(target, True, **arguments)
    assert shader.outcome_count == 0
