"""Price limits and `pace`, for every price that the service returns."""

import tomllib
from contextlib import closing

import msgspec
import pytest
from simulated_service import SimulatedService

from bidshade import InputError, Limits, Shader
from bidshade.service.config import parse_config
from bidshade.service.learning.deployments import load_model_for_arm, serialize_model
from bidshade.service.settings import resolve_settings
from bidshade.service.storage.factory import open_store

CONFIG = """
policy = "fixed-ratio:ratio=0.5"
holdout = 0
rates = {JPY = 150}
[limits." Spring"]
max_bid = 1.5
[limits.high]
min_bid = 3
[limits.gentle]
max_shade = "10%"
[budgets.empty]
amount = 0
[budgets.ample]
amount = 1000
"""


@pytest.fixture
def service(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        yield service


def get_price_and_limit(reply):
    return reply["price"], reply.get("binding_limit")


def shade_bids(service, *bids, imp=None, at=1, currency="USD", **envelope):
    request = {"id": "r", "at": at, "imp": [{"id": "1", **(imp or {})}]}
    response = {"cur": currency, "seatbid": [{"bid": [{"impid": "1", "price": 4, **bid} for bid in bids]}]}
    reply = service.post("/v1/openrtb", request=request, response=response, **envelope)
    return [bid["price"] for seat in reply["seatbid"] for bid in seat["bid"]]


def create_extension(**options):
    return {"ext": {"bidshade": options}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({}, (2.0, None)),
        ({"min_bid": 2.5}, (2.5, "min_bid")),
        ({"min_bid": 9}, (4.0, "min_bid")),
        ({"max_bid": 1.234}, (1.23, "max_bid")),
        ({"max_bid": 1, "floor": 1.1}, (None, "max_bid")),
        ({"max_shade": 0.25}, (3.0, "max_shade")),
        ({"max_shade": 0.25, "current_bid": 3.2}, (2.4, "max_shade")),
        ({"floor": 2.2}, (2.2, "floor")),
        ({"campaign": "SPRING"}, (1.5, "max_bid")),
        ({"campaign": "spring", "max_bid": 1.8}, (1.8, "max_bid")),
        ({"campaign": "spring", "min_bid": 3}, (1.5, "max_bid")),
        ({"campaign": "high", "max_bid": 2.5}, (2.5, "max_bid")),
        ({"campaign": "gentle"}, (3.6, "max_shade")),
        ({"campaign": "spring", "arm": "holdout", "current_bid": 3}, (1.5, "max_bid")),
        ({"campaign": "spring", "auction": "second-price"}, (1.5, "max_bid")),
        ({"pace": 0.5}, (1.0, "pace")),
        ({"pace": 0}, (None, "pace")),
        ({"campaign": "empty"}, (None, "budget")),
        ({"campaign": "empty", "pace": 0.5}, (None, "budget")),
        ({"campaign": "ample", "pace": 0.5}, (1.0, "pace")),
    ],
    ids=str,
)
def test_bid_has_the_expected_price_and_binding_limit(service, body, expected):
    assert get_price_and_limit(service.post("/v1/explain", value=4, **body)) == expected
    assert get_price_and_limit(service.request_bid(4, **body)) == expected


@pytest.mark.parametrize("rollout", [{"mode": "off"}, {"mode": "shadow"}, {"mode": "shadow", "explore": 1}], ids=str)
def test_campaign_limits_hold_in_every_rollout_mode(service, rollout):
    service.post("/v1/rollout", **rollout)
    capped = [service.request_bid(4, campaign="spring", current_bid=3) for _ in range(50)]
    assert max(max(reply["price"], reply.get("would_bid", 0)) for reply in capped) == 1.5
    assert min(service.request_bid(4, campaign="high", current_bid=2)["price"] for _ in range(50)) == 3


def test_probe_bids_stay_below_max_bid(service):
    service.nodes[0].checkpoints.state.summary.probed_exchanges = {"silent"}
    assert {service.request_bid(4, exchange="silent", max_bid=3)["price"] for _ in range(500)} == {2, 3}


def test_pace_multiplies_with_the_budget_multiplier(service, monkeypatch):
    accounts = service.nodes[0].checkpoints.state.accounts
    get_allowance = accounts.get_allowance
    monkeypatch.setattr(accounts, "get_allowance", lambda *args: get_allowance(*args)._replace(multiplier=0.5))
    assert get_price_and_limit(service.request_bid(4, campaign="ample", pace=0.5)) == (0.5, "budget")


def test_route_skips_an_offer_whose_floor_exceeds_max_bid(service):
    offers = {"a": {"value": 4, "floor": 2, "campaign": "spring"}, "b": {"value": 4, "campaign": "spring"}}
    for _ in range(20):
        reply = service.post("/v1/route", offers=offers)
        assert (reply["exchange"], *get_price_and_limit(reply)) == ("b", 1.5, "max_bid")


@pytest.mark.parametrize(
    ("bid", "options", "expected"),
    [
        ({"cid": "spring"}, {}, [1.5]),
        ({"cid": "spring"}, {"arm": "holdout"}, [1.5]),
        ({"cid": "spring", "price": 1.505}, {"arm": "holdout"}, [1.5]),
        ({"cid": "spring", "price": 1.495}, {"arm": "holdout"}, [1.495]),
        ({"cid": "spring"} | create_extension(value=5), {"arm": "holdout"}, [1.5]),
        ({"cid": "spring"}, {"at": 2}, [1.5]),
        ({"cid": "spring"}, {"at": 2, "imp": {"bidfloor": 2}}, []),
        ({"cid": "spring"}, {"currency": "CHF"}, []),
        ({"cid": "spring", "impid": "unknown"}, {}, []),
        ({"cid": "spring", "price": 600}, {"currency": "JPY"}, [225]),
        ({"cid": "spring", "price": 600}, {"currency": "JPY", "at": 2}, [225]),
        ({"price": 600} | create_extension(max_bid=150), {"currency": "JPY"}, [150]),
        (create_extension(min_bid=3), {}, [3]),
        (create_extension(pace=0.5), {}, [1]),
        (create_extension(pace=0), {"at": 2}, []),
    ],
    ids=str,
)
def test_openrtb_price_is_within_limits(service, bid, options, expected):
    assert shade_bids(service, bid, **options) == expected


def test_excess_openrtb_bid_is_not_lowered_below_min_bid(service):
    assert shade_bids(service, {"price": 5}, {"price": 4, "cid": "high"}) == [2.5, 3]


def test_invalid_openrtb_option_commits_no_bid(service):
    with pytest.raises(InputError, match="max_shade"):
        shade_bids(service, {"price": 5}, create_extension(max_shade=2))
    assert service.get_stats()["auctions"] == 0


@pytest.mark.parametrize(
    "body",
    [{"min_bid": -1}, {"max_bid": "x"}, {"max_shade": 1.1}, {"pace": 65}, {"auction_id": "x" * 257}],
    ids=lambda body: next(iter(body)),
)
def test_invalid_field_is_named_in_the_error(service, body):
    with pytest.raises(msgspec.ValidationError, match=next(iter(body))):
        service.request_bid(**body)


def test_min_bid_above_max_bid_is_rejected(service):
    with pytest.raises(InputError, match="min_bid must be at most max_bid"):
        service.request_bid(min_bid=2, max_bid=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits.a]\nmin_bid = 2\nmax_bid = 1", r"limits.a.*at most max_bid"),
        ("[limits.a]\nmax_bid = inf", "max_bid"),
        ("[limits.a]\nmaximum = 1", "maximum"),
        ("[limits.a]\n[limits.A]", "differ only in case"),
    ],
)
def test_invalid_limits_table_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_config(tomllib.loads(text))


def test_reload_replaces_the_limits(service):
    service.reload_config(CONFIG.replace("max_bid = 1.5", "max_bid = 1.1").replace("min_bid = 3", ""))
    assert [service.request_bid(4, campaign=name)["price"] for name in ("spring", "high")] == [1.1, 2]


def test_model_with_unconfigured_limit_is_rejected(tmp_path):
    model = Shader("fixed-ratio", limits={"Spring": Limits(max_bid=1.0)})
    with closing(open_store(str(tmp_path / "state.sqlite"))) as store:
        with pytest.raises(InputError, match=r"max_bid = 1\.0 for campaign 'spring'"):
            resolve_settings(parse_config({"limits": {"spring": {"min_bid": 0.1}}}), store, model)
        settings = resolve_settings(parse_config({"limits": {"SPRING": {"max_bid": 2.0}}}), store, model)
        model.set_limits("autumn", Limits(max_shade=0.5))
        with pytest.raises(InputError, match=r"max_shade = 0\.5 for campaign 'autumn'"):
            load_model_for_arm(settings, "fixed-ratio", serialize_model(model))
