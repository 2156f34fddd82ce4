"""Requirements that every registered routing policy must meet."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidshade import Choice, Router
from bidshade.backtest.exchange_study.simulation import RoutingJob, simulate_routing
from bidshade.core.rng import draw_uniform
from bidshade.routing.policies.registry import ROUTING_POLICIES

EXCHANGE_NAMES = ("a", "b", "c")
CTR, CPM = (0.3, 0.28, 0.05), (1.0, 0.5, 0.75)

pytestmark = pytest.mark.parametrize("policy", ROUTING_POLICIES)


def buy_impressions(router, round_count, draw):
    """Return the exchange of each impression bought, following each cascade up to its first click."""
    purchases = []
    while len(purchases) < round_count:
        choice = router.choose()
        for name in choice.order[: round_count - len(purchases)]:
            clicked = draw() < CTR[EXCHANGE_NAMES.index(name)]
            router.observe(choice, clicked, CPM[EXCHANGE_NAMES.index(name)], exchange=name)
            purchases.append(name)
            if clicked:
                break
    return purchases


def test_simulation_matches_single_calls(policy):
    run = RoutingJob(CTR, CPM, policy, 0.2, tuple(range(1, 1501)), seed=5)
    clicks = run.create_click_rng()
    with np.errstate(over="ignore"):
        purchases = buy_impressions(Router(EXCHANGE_NAMES, 0.2, 5, policy), 1500, lambda: draw_uniform(clicks))
    assert [
        EXCHANGE_NAMES[arm] for arm in np.diff(simulate_routing(run), axis=0, prepend=0).argmax(axis=1)
    ] == purchases


@pytest.mark.parametrize("half_life", [None, 200])
def test_copied_router_makes_same_choices_as_original(policy, half_life, tmp_path):
    router = Router(EXCHANGE_NAMES, 0.2, 1, policy, half_life=half_life)
    buy_impressions(router, 300, np.random.default_rng(0).random)
    router.save(tmp_path / "router")
    clones = [
        copy.copy(router),
        copy.deepcopy(router),
        pickle.loads(pickle.dumps(router)),
        Router.load(tmp_path / "router"),
        Router.from_state(router.state()),
    ]
    expected = buy_impressions(router, 300, np.random.default_rng(1).random)
    for clone in clones:
        assert buy_impressions(clone, 300, np.random.default_rng(1).random) == expected
        assert clone.totals() == router.totals()


def test_first_choices_cover_every_exchange(policy):
    assert sorted(buy_impressions(Router(EXCHANGE_NAMES, policy=policy), 3, lambda: 1.0)) == list(EXCHANGE_NAMES)


def test_exchange_with_higher_price_and_lower_ctr_is_rarely_chosen(policy):
    purchases = simulate_routing(RoutingJob(CTR, CPM, policy, 0.2, (400_000, 500_000), seed=0))
    assert purchases[1, 2] - purchases[0, 2] < 2_000


def test_exchange_that_always_loses_gets_few_bids(policy):
    router = Router(EXCHANGE_NAMES, policy=policy)
    for _ in range(3000):
        choice = router.choose()
        router.observe(choice, **({"won": False} if choice.exchange == "b" else {"price": 1.0}))
    assert router.totals()["b"].impressions == 0
    assert 20 < router.totals()["b"].bids < 500
    assert router.choose(["b"]).order == ("b",)


_STEP_STRATEGY = st.tuples(
    st.sets(st.sampled_from(EXCHANGE_NAMES), min_size=1),
    st.sampled_from([{"won": False}, {"clicked": True}])
    | st.fixed_dictionaries({"clicked": st.booleans(), "price": st.sampled_from([0.0, 1e-300, 0.7, 9e4])}),
)


@settings(max_examples=25)
@given(st.lists(_STEP_STRATEGY, max_size=40), st.sampled_from([0, 0.3, 1]), st.sampled_from([None, 1]), st.booleans())
def test_choices_respect_availability_and_totals_match_reports(policy, steps, alpha, half_life, has_zero_prices):
    router, bids = Router(EXCHANGE_NAMES, alpha, 0, policy, half_life=half_life), Counter()
    for name in EXCHANGE_NAMES * has_zero_prices:
        bids[name] += router.observe(Choice([name]), price=0.0)
    for available, report in steps:
        choice = router.choose(available)
        if choice.exchange is None:
            assert policy == "knapsack"
            break
        assert set(choice.order) <= available and len(set(choice.order)) == len(choice.order)
        bids[choice.exchange] += router.observe(choice, **report)
    restored = Router.from_state(router.state())
    assert Counter({name: total.bids for name, total in restored.totals().items()}) == bids
