"""POST /v1/openrtb: floors, pass-through reasons, and preservation of the response's other fields."""

import copy
import gzip
import json
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

RATES = {"USD": 1, "JPY": 150, "GBP": 0.8}


def create_envelope(imp=None, bid=None, request=None, response=None, exchange=None):
    """Return a request body with one first-price impression and one bid of 4, updated with the arguments."""
    bids = [{"id": "b", "impid": "1", "price": 4, **(bid or {})}]
    return {
        "request": {"id": "r", "at": 1, "imp": [{"id": "1", **(imp or {})}], **(request or {})},
        "response": {"id": "r", "seatbid": [{"bid": bids}], **(response or {})},
        "exchange": exchange,
    }


def get_bids(response):
    return [bid for seat in response.get("seatbid") or () for bid in seat["bid"]]


def shade_bid(server, **overrides):
    (bid,) = get_bids(server.post("/v1/openrtb", **create_envelope(**overrides)))
    return bid


def create_deal(**fields):
    return {"pmp": {"deals": [{"id": "d", **fields}]}}


DEAL_BID_FIELDS = {"dealid": "d"}
DURATION_FLOORS = {"durfloors": [{"maxdur": 15, "bidfloor": 2.5}, {"mindur": 16, "maxdur": 30, "bidfloor": 3}]}


@pytest.mark.parametrize(
    ("overrides", "price"),
    [
        ({}, 2),
        ({"imp": {"bidfloor": 2.444444444444445}}, 2.45),
        ({"imp": {"bidfloor": 4.01}, "bid": {"price": 4.01}}, 4.01),
        ({"request": {"at": None}, "exchange": "first"}, 2),
        ({"bid": {"price": "4.000000"}}, 2),
        ({"imp": {"bidfloor": 150, "bidfloorcur": "JPY"}, "bid": {"price": 1.5}}, 1),
        ({"imp": {"bidfloor": 2.2, "bidfloorcur": "gbp"}}, 2.75),
        ({"imp": {"bidfloor": 2.5}, "bid": {"price": 600}, "response": {"cur": "JPY"}}, 375),
        ({"imp": {"bidfloor": 2.21, "bidfloorcur": "GBP"}, "response": {"cur": "GBP"}}, 2.22),
        ({"imp": {"bidfloor": 5, **create_deal(bidfloor=2.3)}, "bid": DEAL_BID_FIELDS}, 2.3),
        ({"imp": {"bidfloor": 1, "bidfloorcur": "JPY", **create_deal(bidfloor=3)}, "bid": DEAL_BID_FIELDS}, 3),
        ({"imp": {"bidfloor": 3.5, **create_deal()}, "bid": DEAL_BID_FIELDS}, 3.5),
        ({"imp": create_deal(at=1), "bid": DEAL_BID_FIELDS, "request": {"at": 2}}, 2),
        ({"imp": {"bidfloor": 3.9, "video": {"mincpmpersec": 0.1}}, "bid": {"dur": 30}}, 3),
        ({"imp": {"bidfloor": 3.9, "audio": DURATION_FLOORS}, "bid": {"dur": 15}}, 2.5),
        ({"imp": {"bidfloor": 3.9, "audio": DURATION_FLOORS}, "bid": {"dur": 31}}, 3.9),
        ({"imp": {"bidfloor": 2.1, "banner": {}, "video": DURATION_FLOORS}, "bid": {"mtype": 1}}, 2.1),
        ({"imp": {"bidfloor": 3.9, "native": {}, "video": DURATION_FLOORS}, "bid": {"dur": 10}}, 3.9),
        ({"imp": {"bidfloor": 3.9, "banner": {}, "video": DURATION_FLOORS}, "bid": {"dur": 10}}, 3.9),
    ],
)
def test_shaded_price_respects_the_applicable_floor(half_ratio_server, overrides, price):
    bid = shade_bid(half_ratio_server, **overrides)
    assert (bid["price"], bid["ext"]["bidshade"].get("reason")) == (price, None)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"request": {"at": 2}}, "second_price"),
        ({"request": {"at": None}}, "second_price"),
        ({"request": {"at": 501}}, "auction_type"),
        ({"imp": create_deal(at=3, bidfloor=2), "bid": DEAL_BID_FIELDS}, "fixed_price"),
        ({"imp": create_deal(guar=1), "bid": DEAL_BID_FIELDS}, "guaranteed_deal"),
        ({"bid": DEAL_BID_FIELDS}, "unknown_deal"),
        ({"imp": {"pmp": {"private_auction": 1}}}, "private_auction"),
        ({"imp": {"bidfloor": 1, "bidfloorcur": "EuR"}}, "no_rate"),
        ({"response": {"cur": "TYR"}}, "no_rate"),
        ({"request": {"cur": ["GBP"]}}, "currency_not_allowed"),
        ({"imp": {"bidfloor": 4.5}}, "under_floor"),
        ({"imp": {"bidfloor": 1e300}}, "under_floor"),
        ({"imp": {"bidfloor": 4.444444444444445}, "bid": {"price": 4.446}}, "no_tick_in_range"),
        ({"imp": {"bidfloor": "cheap"}}, "bad_floor"),
        ({"imp": {"bidfloor": -1}}, "bad_floor"),
        ({"imp": {"video": DURATION_FLOORS}}, "unknown_duration"),
        ({"imp": {"qty": {"multiplier": "many"}}}, "bad_quantity"),
        ({"bid": {"impid": "2"}}, "unknown_impression"),
        ({"request": {"imp": [{"id": "1", "bidfloor": 3}, {"id": 1}]}}, "unknown_impression"),
        *(({"bid": {"price": price}}, "bad_price") for price in (0, -1, "NaN", "inf", True, [], 1e300)),
    ],
)
def test_unshadeable_bid_passes_through_with_a_counted_reason(half_ratio_server, get_metric_delta, overrides, reason):
    bid = shade_bid(half_ratio_server, **overrides)
    assert bid["price"] == overrides.get("bid", {}).get("price", 4)
    assert bid["ext"]["bidshade"]["reason"] == reason
    assert get_metric_delta("passed_through", reason) == 1


def test_unmodified_fields_keep_their_exact_values(half_ratio_server):
    body = """{"request": {"id":7606327141949238687,"at":"1","tmax":933.33,"imp":[{"id":1,"bidfloor":"0.5"}]},
      "response": {"id":76063271419492386871234,"x":[0.10000000000000000001,null],"seatbid":[{"seat":"007","bid":[
        {"id":7606327141949238687,"impid":1,"price":0.8,"adm":"<é\\u2028>","ext":{"own":1.10}}]}]}}"""
    reply = json.loads(half_ratio_server.http.post("/v1/openrtb", content=body).text, parse_float=Decimal)
    (bid,) = get_bids(reply)
    assert bid["price"] == Decimal("0.5")
    for added in ("nurl", "burl", "lurl"):
        del bid[added]
    del bid["ext"]["bidshade"]
    bid["price"] = Decimal("0.8")
    assert reply == json.loads(body, parse_float=Decimal)["response"]


def test_multiple_bids_keep_their_price_order_and_get_distinct_ids(half_ratio_server):
    offers = [("1", 3.99), ("2", 4), ("1", 3.98), ("1", 1)]
    seats = [{"seat": str(price), "bid": [{"impid": imp, "price": price}]} for imp, price in offers]
    request = {"imp": [{"id": "1"}, {"id": "2", "bidfloor": 3}]}
    bids = get_bids(
        half_ratio_server.post("/v1/openrtb", **create_envelope(request=request, response={"seatbid": seats}))
    )
    assert [bid["price"] for bid in bids] == [1.99, 3, 1.98, 0.5]
    assert len({bid["ext"]["bidshade"]["id"] for bid in bids}) == 4


def test_grouped_bids_pass_through(half_ratio_server):
    seats = [{"group": 1, "bid": [{"impid": "1", "price": 4}, {"impid": "2", "price": 3}]}]
    body = create_envelope(request={"imp": [{"id": "1"}, {"id": "2"}]}, response={"seatbid": seats})
    bids = get_bids(half_ratio_server.post("/v1/openrtb", **body))
    assert [(bid["price"], bid["ext"]["bidshade"]["reason"]) for bid in bids] == [(4, "group"), (3, "group")]


def test_request_with_the_test_flag_changes_no_state(half_ratio_server, get_metric_delta):
    body = create_envelope(request={"test": 1}, bid={"cid": "capped"})
    assert half_ratio_server.post("/v1/openrtb", **body) == body["response"]
    assert (
        get_metric_delta("auctions")
        == get_metric_delta("pending")
        == get_metric_delta("budgets", "capped", "held")
        == 0
    )


def test_budgeted_bid_of_unknown_cost_is_removed(half_ratio_server):
    assert not get_bids(
        half_ratio_server.post("/v1/openrtb", **create_envelope(bid={"cid": "capped"}, response={"cur": "TYR"}))
    )


def test_gzip_is_supported_in_requests_and_responses(half_ratio_server):
    body = gzip.compress(json.dumps(create_envelope(bid={"adm": "x" * 5_000})).encode())
    reply = half_ratio_server.http.post("/v1/openrtb", content=body, headers={"Content-Encoding": "gzip"})
    assert reply.headers["content-encoding"] == "gzip"
    assert get_bids(reply.json())[0]["price"] == 2


def test_only_missing_notice_urls_are_added(half_ratio_server, get_metric_delta):
    buyer_url = "https://dsp.example/w?s=${BIDSHADE_ID}&p=${AUCTION_PRICE}"
    bid = shade_bid(half_ratio_server, bid={"nurl": buyer_url, "lurl": "https://dsp.example/l"})
    assert bid["nurl"] == buyer_url.replace("${BIDSHADE_ID}", bid["ext"]["bidshade"]["id"])
    assert bid["lurl"] == "https://dsp.example/l"
    assert bid["burl"].startswith("https://notices.example/v1/notice/billing?")
    billing_url = urlsplit(bid["burl"].replace("${AUCTION_PRICE}", "1.9"))
    assert (
        half_ratio_server.http.get(f"{half_ratio_server.notice_url}{billing_url.path}?{billing_url.query}").status_code
        == 200
    )
    assert get_metric_delta("spend") == 0.0019


def test_spend_is_converted_and_multiplied_by_the_quantity(half_ratio_server, get_metric_delta):
    bid = shade_bid(half_ratio_server, imp={"qty": {"multiplier": 2.5}}, bid={"price": 600}, response={"cur": "JPY"})
    half_ratio_server.send_notice("win", bid["ext"]["bidshade"]["id"], price=270)
    assert get_metric_delta("spend") == 0.0045


@pytest.mark.parametrize(
    ("imp", "publication", "placement"),
    [
        ({"tagid": "t", "ext": {"gpid": "/1/top"}}, {"site": {"domain": "a.example"}}, "/1/top"),
        ({"tagid": "007"}, {"site": {"domain": "a.example"}}, "a.example/007"),
        ({"tagid": "t"}, {"app": {"bundle": "com.a", "domain": "a.example"}}, "com.a/t"),
    ],
)
def test_placement_is_the_gpid_or_the_domain_and_tag(half_ratio_server, imp, publication, placement):
    shade_bid(half_ratio_server, imp=imp, request=publication)
    assert placement in [row["placement"] for row in half_ratio_server.get("/v1/stats", placements=1_000)["placements"]]


def test_personal_data_is_not_stored(half_ratio_server):
    personal_data = {
        "user": {"id": "SECRET-1", "buyeruid": "SECRET-2"},
        "device": {"ip": "SECRET-3", "ifa": "SECRET-4", "ua": "SECRET-5", "geo": {"zip": "SECRET-6"}},
        "site": {"domain": "stored.example", "page": "https://stored.example/?SECRET-7"},
    }
    shade_bid(half_ratio_server, request=personal_data)
    half_ratio_server.get_stats()
    stored_bytes = b"".join(path.read_bytes() for path in half_ratio_server.directory.iterdir())
    assert b"stored.example" in stored_bytes
    assert b"SECRET" not in stored_bytes


def test_sample_requests_are_priced_correctly_or_rejected(half_ratio_server, shared_directory):
    rejected_names, shaded_count = [], 0
    for path in sorted((shared_directory / "openrtb-samples/requests").glob("*.json")):
        request = json.loads(path.read_text())
        currency = (request.get("cur") or ["USD"])[0]
        # Bid on each impression in the open auction and on each deal. Half of the value is below most floors.
        for imp in request["imp"]:
            for deal in [None, *imp.get("pmp", {}).get("deals", [])]:
                floor_source = deal if deal and "bidfloor" in deal else imp
                rates = RATES.get(floor_source.get("bidfloorcur", "USD")), RATES.get(currency)
                floor = floor_source.get("bidfloor", 0) * (rates[1] / rates[0] if all(rates) else 1)
                value = round(floor * 1.5 + 0.1 * (rates[1] or 1), 2)
                bid = {"impid": imp.get("id"), "price": value, "mtype": 1, "dealid": deal and deal["id"]}
                response = {"id": request["id"], "cur": currency, "seatbid": [{"bid": [bid]}]}
                body = {"request": request, "response": response, "exchange": "first"}
                reply = half_ratio_server.http.post("/v1/openrtb", json=body)
                if reply.status_code == 400:
                    assert "`id` - at `$.request.imp[0]`" in reply.json()["error"]
                    rejected_names.append(path.stem)
                    continue
                (shaded_bid,) = get_bids(reply.json())
                is_open = deal or not imp.get("pmp", {}).get("private_auction")
                is_first_price = ((deal or {}).get("at") or request.get("at") or 1) == 1
                has_rates = rates[1] and (rates[0] or not floor)
                if is_open and is_first_price and has_rates and not request.get("test"):
                    shaded_count += 1
                    assert floor - 1e-9 <= shaded_bid["price"] < value, path.stem
                    assert abs(shaded_bid["price"] - max(floor, value / 2)) < 0.0201 * max(rates[1], 1), path.stem
                else:
                    assert shaded_bid["price"] == value, path.stem
    assert rejected_names == ["rtbkit-openrtb1"]
    assert shaded_count > 15


def test_sample_responses_keep_their_other_fields(half_ratio_server, shared_directory):
    paths = sorted((shared_directory / "openrtb-samples/responses").glob("*.json"))
    assert paths
    for path in paths:
        response = json.loads(path.read_text())
        imps = [{"id": id} for id in {bid["impid"] for bid in get_bids(response)}] or [{"id": "1"}]
        reply = half_ratio_server.post("/v1/openrtb", request={"id": "r", "at": 1, "imp": imps}, response=response)
        expected = copy.deepcopy(response)
        for shaded, original in zip(get_bids(reply), get_bids(expected), strict=True):
            assert 0 < float(shaded["price"]) <= float(original["price"]), path.stem
            extension = shaded["ext"]["bidshade"]
            original |= {"price": shaded["price"], "ext": original.get("ext", {}) | {"bidshade": extension}}
            original |= {
                name: shaded[name] for name in ("nurl", "burl", "lurl") if name in shaded and not original.get(name)
            }
        assert reply == expected, path.stem
