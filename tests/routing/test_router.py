"""The Router's reporting, validation, state and decay."""

import copy
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidshade import Choice, InputError, Router
from bidshade.core.saved import State
from bidshade.routing.router import ExchangeTotals

EXCHANGE_NAMES = ["a", "b", "c"]
REPORTS = [{"price": 2.0}, {"clicked": True}, {"clicked": True, "price": 2.0}, {"won": False}]


def get_state_snapshot(router):
    settings, arrays = router.state()
    return settings, {name: array.tolist() for name, array in arrays.items()}


@given(st.lists(st.sampled_from(REPORTS), min_size=1, max_size=6))
def test_repeated_reports_count_once_in_any_order(reports):
    router = Router(EXCHANGE_NAMES)
    choice = router.choose(["b"])
    for report in reports:
        before = get_state_snapshot(router)
        assert router.observe(choice, **report) == (get_state_snapshot(router) != before)
    clicked, has_price = (any(key in report for report in reports) for key in ("clicked", "price"))
    has_impression = clicked or has_price
    assert router.totals()["b"] == ExchangeTotals(
        1,
        has_impression,
        clicked,
        0.002 * has_price,
        float(clicked) if has_impression else None,
        2.0 if has_price else None,
    )


def test_delayed_click_gives_same_state_as_immediate_click():
    immediate_router, delayed_router = Router(EXCHANGE_NAMES), Router(EXCHANGE_NAMES)
    choices = [Choice([name]) for name in EXCHANGE_NAMES * 3]
    for choice in choices:
        immediate_router.observe(copy.copy(choice), clicked=choice.exchange == "a", price=0.5)
        delayed_router.observe(choice, price=0.5)
    for choice in choices * 2:
        delayed_router.observe(choice, clicked=choice.exchange == "a")
    assert get_state_snapshot(immediate_router) == get_state_snapshot(delayed_router)


def test_long_cascade_counts_each_step_separately():
    names = [f"x{k}" for k in range(40)]
    router, choice = Router(names), Choice(names)
    for name in names[:30] * 2:
        router.observe(choice, price=1.0, exchange=name)
    router.observe(choice, clicked=True, exchange="x29")
    totals = router.totals().values()
    assert [total.impressions for total in totals] == [1] * 30 + [0] * 10
    assert [total.clicks for total in totals] == [0] * 29 + [1] + [0] * 10


def test_rebuilt_choice_preserves_reported_flags():
    router = Router(EXCHANGE_NAMES)
    choice = Choice(list(router.choose(["a"]).order))
    assert router.observe(choice, price=1.0)
    for clone in (Choice(choice.order, choice.reported), pickle.loads(pickle.dumps(choice))):
        assert not router.observe(clone, price=1.0)
    assert router.observe(Choice.bought("a"), clicked=True)
    assert router.totals()["a"] == ExchangeTotals(1, 1, 1, 0.001, 1.0, 1.0)


@pytest.mark.parametrize("price", [2, np.float32(2), np.int64(2), Decimal(2)])
def test_observe_accepts_non_float_numeric_prices(price):
    router = Router(np.array(EXCHANGE_NAMES))
    router.observe(router.choose(["a"]), clicked=np.True_, price=price, won=1)
    assert router.totals()["a"] == ExchangeTotals(1, 1, 1, 0.002, 1.0, 2.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *[
            (lambda router, choice, price=price: router.observe(choice, price=price), "price must be")
            for price in (math.nan, math.inf, -0.1, "1", True, 10**400, Decimal("NaN"))
        ],
        *[
            (lambda router, choice, flag=flag: router.observe(choice, flag, 1.0), "clicked must be")
            for flag in (2, "no", None, math.nan)
        ],
        (lambda router, choice: router.observe(choice), "price is required"),
        (lambda router, choice: router.observe(choice, won=False, price=1.0), "lost bid"),
        (lambda router, choice: router.observe(choice, won=False, clicked=True), "lost bid"),
        (lambda router, choice: router.observe(choice, price=1.0, exchange="z"), "not in this choice"),
        (lambda router, choice: router.observe(Choice(["z"]), price=1.0), "unknown exchange 'z'"),
        (lambda router, choice: router.observe(Choice([]), price=1.0), "choice.exchange is None"),
        (lambda router, choice: router.observe("a", price=1.0), "must be a Choice"),
        (lambda router, choice: Choice(["a"], -1), "reported must be"),
        (lambda router, choice: router.choose(["a", "z"]), "unknown exchange 'z'"),
        (lambda router, choice: router.choose([]), "at least one"),
        (lambda router, choice: router.choose("a"), "list of names"),
        (lambda router, choice: router.add_exchange("a"), "twice"),
        (lambda router, choice: router.add_exchange(""), "non-empty"),
        (lambda router, choice: router.remove_exchange("z"), "unknown exchange"),
        (lambda router, choice: router.reseed(-1), "seed"),
    ],
)
def test_invalid_input_raises_and_leaves_state_unchanged(call, message):
    router = Router(EXCHANGE_NAMES)
    choice = router.choose()
    before = get_state_snapshot(router)
    with pytest.raises(InputError, match=message):
        call(router, choice)
    assert (get_state_snapshot(router), choice.reported) == (before, 0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"exchanges": []}, "at least one"),
        ({"exchanges": [1, 2]}, "must be a non-empty string"),
        ({"alpha": 1.5}, "alpha"),
        ({"alpha": math.nan}, "alpha"),
        ({"half_life": 0}, "half_life"),
        ({"policy": "best"}, "unknown policy"),
        ({"policy": "cs-ucb:horizon=1"}, "horizon"),
    ],
)
def test_invalid_settings_are_rejected(setting, message):
    with pytest.raises(InputError, match=message):
        Router(**{"exchanges": EXCHANGE_NAMES} | setting)


def test_add_and_remove_preserve_other_exchanges():
    router = Router(EXCHANGE_NAMES)
    for price, name in enumerate(EXCHANGE_NAMES):
        router.observe(Choice([name]), price=price)
    router.remove_exchange("a")
    router.add_exchange("d")
    assert {name: total.cpm for name, total in router.totals().items()} == {"b": 1, "c": 2, "d": None}
    assert router.choose().exchange == "d"
    with pytest.raises(InputError, match="at least one"):
        Router(["a"]).remove_exchange("a")


def test_state_with_invalid_array_is_rejected():
    settings, arrays = Router(EXCHANGE_NAMES).state()
    statistics = arrays["arm_statistics"]
    for invalid_statistics in (statistics[:2], statistics - 1, statistics * math.nan):
        with pytest.raises(InputError, match="arm_statistics"):
            Router.from_state(State(settings, arrays | {"arm_statistics": invalid_statistics}))


def test_reseed_changes_choice_sequence():
    routers = [Router(EXCHANGE_NAMES) for _ in range(3)]
    routers[2].reseed(1)
    expected, same_seed, different_seed = ([router.choose().exchange for _ in range(30)] for router in routers)
    assert expected == same_seed != different_seed


def test_concurrent_duplicate_reports_count_once():
    router = Router(EXCHANGE_NAMES)
    choices = [router.choose() for _ in range(2000)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            new_report_counts = pool.map(
                lambda _: sum(router.observe(choice, True, 1.0) for choice in choices), range(4)
            )
            assert sum(new_report_counts) == 2000
    finally:
        sys.setswitchinterval(interval)
    assert sum(total.clicks for total in router.totals().values()) == 2000


def test_half_life_adapts_to_ctr_drift():
    def measure_final_cheap_fraction(half_life, seed):
        router, rng = Router(["cheap", "expensive"], half_life=half_life), np.random.default_rng(seed)
        cheap_flags = []
        for step, draw in enumerate(rng.random(24_000)):
            choice = router.choose()
            is_cheap = choice.exchange == "cheap"
            router.observe(choice, draw < (0.1 if is_cheap and step > 20_000 else 0.2), 1.0 if is_cheap else 1.5)
            cheap_flags.append(is_cheap)
        assert sum(total.impressions for total in router.totals().values()) == 24_000
        return np.mean(cheap_flags[22_000:])

    with_decay, without_decay = (
        np.median([measure_final_cheap_fraction(half_life, seed) for seed in range(5)]) for half_life in (500, None)
    )
    assert with_decay < 0.2 < 0.5 < without_decay


@pytest.mark.parametrize("policy", ["auto", "cs-ucb", "cs-etc"])
def test_late_price_after_impression_decay_leaves_exchange_untried(policy):
    router = Router(["a", "b"], policy=policy, half_life=1)
    first_choice = router.choose(["a"])
    router.observe(first_choice, clicked=True)
    for _ in range(1_200):
        router.observe(router.choose(["b"]), price=1.0)
    router.observe(first_choice, price=5.0)
    assert router.choose().order == ("a",)
