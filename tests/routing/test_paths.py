"""Path selection and ranking, for an impression that several exchanges offer."""

import copy
from collections import Counter

import numpy as np
import pytest
from simulated_service import SimulatedService

import bidshade
from bidshade import Buyer, InputError, Offer, Router, Shader
from bidshade.routing.path_ranking import rank_paths
from bidshade.routing.path_sums import PathSums

EXCHANGE_NAMES = ("a", "b")


def simulate_auctions(buyer, markups=(1, 1), serve_rates=(1, 1), ctrs=(0, 0), rounds=12_000, seed=0):
    """Return the fraction of the last quarter's bids that went to exchange "b"."""
    rng, chosen_indexes = np.random.default_rng(seed), []
    for price, (serve_draw, click_draw) in zip(rng.lognormal(0, 0.3, rounds), rng.random((rounds, 2)), strict=True):
        purchase = buyer.bid(dict.fromkeys(EXCHANGE_NAMES, Offer(3.0, "top")))
        index = EXCHANGE_NAMES.index(purchase.exchange)
        won = purchase.price >= price * markups[index] and serve_draw < serve_rates[index]
        buyer.observe(purchase, won, price * markups[index] if purchase.exchange in buyer.auctions else None)
        if won and click_draw < ctrs[index]:
            buyer.click(purchase)
        chosen_indexes.append(index)
    return np.mean(chosen_indexes[-rounds // 4 :])


def create_buyer(alpha=0.1, **options):
    return Buyer(Router(EXCHANGE_NAMES, alpha), Shader(), **options)


@pytest.mark.parametrize(
    ("options", "market"),
    [
        ({}, {"markups": (1.3, 1)}),
        ({}, {"markups": (0.8, 1), "serve_rates": (0.3, 1)}),
        ({"fees": {"a": 0.4}}, {"markups": (0.9, 1)}),
        ({"auctions": {"b": "second-price"}}, {"markups": (0.95, 1)}),
        ({"auctions": {"a": "second-price"}}, {"markups": (2.2, 1)}),
        ({"alpha": 0.9}, {"markups": (0.9, 1), "ctrs": (0.02, 0.06)}),
    ],
    ids=["price", "serve rate", "fee", "second price", "expensive second price", "clicks"],
)
def test_buyer_chooses_path_with_highest_expected_gain(options, market):
    assert simulate_auctions(create_buyer(**options), **market) > 0.85


def test_alpha_bounds_click_quality_loss():
    market = {"markups": (0.2, 1.6), "ctrs": (0.07, 0.1), "rounds": 30_000}
    assert simulate_auctions(create_buyer(alpha=0.1), **market) > 0.85
    assert simulate_auctions(create_buyer(alpha=0.5), **market) < 0.15


def test_buyer_learns_best_path_per_placement():
    buyer, rng, is_correct = create_buyer(), np.random.default_rng(0), []
    for domain, price in zip(rng.integers(6, size=12_000), rng.lognormal(0, 0.3, 12_000), strict=True):
        purchase = buyer.bid(dict.fromkeys(EXCHANGE_NAMES, Offer(3.0, f"site-{domain}")))
        is_correct.append(purchase.exchange == EXCHANGE_NAMES[domain % 2])
        buyer.observe(purchase, purchase.price >= price * (1 if is_correct[-1] else 1.4))
    assert np.mean(is_correct[-3_000:]) > 0.9


def test_price_plus_fee_never_exceeds_value():
    buyer = Buyer(Router(EXCHANGE_NAMES), Shader("landscape:keep_wins=1"))
    purchase = buyer.bid({"a": Offer(2.2, fee=0.1), "b": Offer(2.2, floor=2.1, fee=0.1)})
    assert (purchase.exchange, purchase.price) == ("a", 2.0)
    buyer.observe(purchase, True)
    assert buyer.router.totals()["a"].cpm == pytest.approx(2.2)


def test_buyer_with_copied_router_and_shader_matches_original():
    buyer = create_buyer()
    simulate_auctions(buyer, ctrs=(0.05, 0.1), rounds=2_000)
    clone = Buyer(copy.deepcopy(buyer.router), copy.deepcopy(buyer.shader))
    for instance in (buyer, clone):
        simulate_auctions(instance, ctrs=(0.05, 0.1), rounds=500, seed=1)
    assert buyer.router.totals() == clone.router.totals()


@pytest.mark.parametrize(
    "offers",
    [
        {},
        {"c": Offer(1.0)},
        {"a": 1.0},
        {"a": Offer(np.nan)},
        {"a": Offer(1.0, fee=-1)},
        {"a": Offer(1.0), "b": Offer(1.0, "x\0")},
    ],
)
def test_invalid_offers_are_rejected(offers):
    with pytest.raises(InputError):
        create_buyer().bid(offers)


def test_equal_paths_are_rarely_marked_drop():
    rng, drop_count = np.random.default_rng(0), 0
    for _ in range(500):
        paths = {}
        for name, count in zip("abcde", (10 ** rng.uniform(1, 3.5, 5)).astype(int), strict=True):
            surplus = rng.uniform(0, 0.8, rng.binomial(count, 0.1))
            paths[name] = {"s": PathSums(count, len(surplus), surplus.sum(), surplus @ surplus)}
        drop_count += any(row["drop"] for row in rank_paths("site", paths))
    assert drop_count <= 5


def test_replay_ranks_paths_per_domain():
    rng = np.random.default_rng(0)
    domain, exchange = rng.choice(["x", "y"], 8_000), rng.choice(EXCHANGE_NAMES, 8_000)
    price = rng.lognormal(0, 0.3, 8_000) * np.where((domain == "x") & (exchange == "a"), 1.6, 1)
    log = {"value": np.full(8_000, 3.0), "market_price": price, "domain": domain, "exchange": exchange}
    rows = bidshade.replay(log).paths().to_pylist()
    assert [(row["domain"], row["exchange"], row["rank"]) for row in rows if row["drop"]] == [("x", "a", 2)]


def test_logged_win_without_value_does_not_change_path_ranking():
    rng = np.random.default_rng(0)
    log = {"value": np.full(4_000, 3.0), "bid": rng.uniform(1, 2, 4_000), "won": rng.random(4_000) < 0.5}
    log |= {"domain": np.full(4_000, "x"), "exchange": rng.choice(EXCHANGE_NAMES, 4_000)}
    log["value"][-1], log["won"][-1] = 0.0, True
    without_last_row = {name: column[:-1] for name, column in log.items()}
    actual, expected = (bidshade.replay(rows, "unshaded").paths().to_pylist() for rows in (log, without_last_row))
    assert actual == expected != []


def test_service_records_route_and_bid_under_one_id(tmp_path):
    rng, win_counts, clicks = np.random.default_rng(0), Counter(), 0
    offers = [{"exchange": name, "value": 3.0, "placement": "top"} for name in EXCHANGE_NAMES]
    offers[0]["current_bid"] = 2.1234
    with SimulatedService(tmp_path, "[exchanges.default]\ntimeout = 1") as service:
        for step, price in enumerate(rng.lognormal(0, 0.3, 3_000)):
            reply = service.post("/v1/route", offers=offers)
            assert reply["arm"] != "holdout" or (reply["exchange"], reply["price"]) == ("a", 2.1234)
            won = bool(reply["price"] >= price * (1.5 if reply["exchange"] == "a" else 1))
            service.send_notice("win" if won else "loss", reply["id"])
            if won and step % 20 == 0:
                clicks += service.post("/v1/route/feedback", id=reply["id"], clicked=True)["ok"]
            win_counts[reply["exchange"]] += won
            service.advance_clock(0.05)
        service.advance_clock(5)
        stats = service.get_stats()
    assert win_counts["b"] > 3 * win_counts["a"] and stats["saving"]["verdict"] == "better"
    assert {name: totals["impressions"] for name, totals in stats["routing"].items()} == win_counts
    assert sum(totals["clicks"] for totals in stats["routing"].values()) == clicks == stats["clicks"]


def test_service_marks_expensive_path_drop_from_separate_requests(tmp_path):
    rng = np.random.default_rng(0)
    with SimulatedService(tmp_path, "[exchanges.default]\ntimeout = 1") as service:
        for exchange, price in zip(rng.choice(EXCHANGE_NAMES, 2_000), rng.lognormal(0, 0.3, 2_000), strict=True):
            bid = service.request_bid(3.0, exchange=exchange, features={"domain": "news.example"})
            service.send_notice("win" if bid["price"] >= price * (1.6 if exchange == "a" else 1) else "loss", bid["id"])
            service.advance_clock(0.05)
        rows = service.get("/v1/paths")["paths"]
    assert [(row["exchange"], row["drop"]) for row in rows] == [("b", False), ("a", True)]


def count_routed_bids(tmp_path, offers, medians, config="", exchanges_without_notices=(), rounds=2_000):
    """Return the number of bids on each exchange in the second half of the rounds."""
    rng, bids = np.random.default_rng(0), []
    with SimulatedService(tmp_path, f"holdout = 0\n{config}\n[exchanges.default]\ntimeout = 1") as service:
        for noise in rng.lognormal(0, 0.4, rounds):
            reply = service.post(
                "/v1/route", offers={name: {"value": 2.0, **fields} for name, fields in offers.items()}
            )
            price = noise * medians[reply["exchange"]]
            if reply["price"] and reply["exchange"] not in exchanges_without_notices:
                paid = price if offers[reply["exchange"]].get("auction") else reply["price"]
                service.send_notice("win" if reply["price"] >= price else "loss", reply["id"], price=paid)
            bids.append(reply["price"] and reply["exchange"])
            service.advance_clock(0.05)
    return Counter(bids[rounds // 2 :])


@pytest.mark.parametrize(
    ("offer_fields", "median", "options"),
    [
        ({}, 0.5, {"exchanges_without_notices": "b"}),
        ({"campaign": "c"}, 0.5, {"config": "[budgets.c]\namount = 0.01"}),
        ({}, 0.5, {"config": "[rollout.exchanges.b]\nshare = 0"}),
    ],
    ids=["no notices", "budget spent", "not rolled out"],
)
def test_unusable_path_takes_no_traffic_from_other_paths(tmp_path, offer_fields, median, options):
    assert count_routed_bids(tmp_path, {"a": {}, "b": offer_fields}, {"a": 1.0, "b": median}, **options)["a"] > 900


def test_service_learns_second_price_path_from_notices(tmp_path):
    assert count_routed_bids(tmp_path, {"a": {}, "b": {"auction": "second-price"}}, {"a": 1.2, "b": 0.8})["b"] > 900


def test_low_value_inventory_does_not_lower_click_quality():
    buyer, rng, contested_choices = create_buyer(), np.random.default_rng(0), []
    for price, click_draw, offer_draw in zip(rng.lognormal(0, 0.4, 20_000), *rng.random((2, 20_000)), strict=True):
        offers = dict.fromkeys(EXCHANGE_NAMES, Offer(2.0, "top")) if offer_draw < 0.5 else {"a": Offer(0.5, "low")}
        purchase = buyer.bid(offers)
        won = purchase.price >= price * purchase.value / 2 * (1.4 if purchase.exchange == "b" else 1)
        buyer.observe(purchase, won)
        if won and click_draw < 0.02 * purchase.value:
            buyer.click(purchase)
        contested_choices += [purchase.exchange] * (len(offers) - 1)
    assert contested_choices[-3_000:].count("a") > 2_000


def test_paths_are_compared_within_strata():
    def create_sums(count, surplus):
        return PathSums(count, count, count * surplus, count * (surplus**2 + 0.01))

    different_placement_mix = {
        "a": {"scheap": create_sums(9_000, 0.5), "sexpensive": create_sums(1_000, 0.1)},
        "b": {"scheap": create_sums(2_000, 0.56), "sexpensive": create_sums(8_000, 0.12)},
    }
    assert [(row["exchange"], row["drop"]) for row in rank_paths("site", different_placement_mix)] == [
        ("b", False),
        ("a", False),
    ]
    different_bid_kinds = {"a": {"stop": create_sums(5_000, 0.5)}, "b": {"ctop": create_sums(5_000, 0.1)}}
    assert not any(row["drop"] for row in rank_paths("site", different_bid_kinds))
