"""Exchange-specific variants of OpenRTB: macros, pods, multipliers and Google's feedback."""

import pytest
from simulated_service import SimulatedService

CONFIG = """
holdout = 0
public_url = "https://notices.example"
[exchanges.default]
timeout = 2
[exchanges.google]
google = true
[exchanges.own]
min_to_win_macro = "${MIN_BID_TO_WIN}"
"""


@pytest.fixture
def service(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        yield service


def shade_bids(service, bids=({},), imp=None, exchange=None, **request):
    reply = service.post(
        "/v1/openrtb",
        request={"id": "r", "at": 1, "imp": [{"id": "1", **(imp or {})}], **request},
        response={"seatbid": [{"bid": [{"impid": "1", "price": 2} | bid for bid in bids]}]},
        exchange=exchange,
    )
    return reply["seatbid"][0]["bid"]


def get_bid_id(bid):
    return bid["ext"]["bidshade"]["id"]


def test_id_macro_is_expanded_in_markup_and_trackers(service):
    fields = {"adm": "<VAST>${BIDSHADE_ID}</VAST>", "ext": {"impression_tracking_url": ["//t/${BIDSHADE_ID}"]}}
    (bid,) = shade_bids(service, [fields])
    assert bid["adm"] == f"<VAST>{get_bid_id(bid)}</VAST>"
    assert bid["ext"]["impression_tracking_url"] == [f"//t/{get_bid_id(bid)}"]


def test_configured_macro_is_used_in_notice_urls(service):
    assert "min_to_win=${MIN_BID_TO_WIN}" in shade_bids(service, exchange="own")[0]["lurl"]


@pytest.mark.parametrize(("mediation", "wins"), [(0.1, 1), (5.0, 0)])
@pytest.mark.parametrize("response", [{"response": None}, {}])
def test_google_feedback_without_a_response_uses_the_mediation_price(service, response, mediation, wins):
    (bid,) = shade_bids(service, exchange="google")
    feedback = {"event_notification_token": {"payload": get_bid_id(bid)}, "creative_status_code": 1}
    feedback |= {"minimum_bid_to_win": 0.3, "sampled_mediation_cpm_ahead_of_auction_winner": mediation}
    request = {"id": "next", "imp": [{"id": "1"}], "ext": {"bid_feedback": [feedback]}}
    assert service.post("/v1/openrtb", request=request, exchange="google", **response) == {}
    service.advance_clock(10)
    stats = service.get_stats()
    assert (stats["wins"], stats["losses"], stats["learned"]) == (wins, 1 - wins, {"landscape": 1})


def test_each_ad_in_a_pod_is_shaded_and_trained_on(service):
    for bid in shade_bids(service, [{"dur": 15}] * 3, {"video": {"poddur": 60, "maxseq": 3}, "exp": 5}):
        assert bid["price"] < 2
        service.send_notice("billing", get_bid_id(bid))
    service.advance_clock(20)
    assert service.get_stats()["learned"] == {"landscape": 3}


@pytest.mark.parametrize(
    ("overrides", "query"),
    [
        ({"imp": {"qty": {"multiplier": 30.3}}}, {"multiplier": 10}),
        ({"device": {"ext": {"dooh": {"impmultiply": 10}}}}, {}),
    ],
)
def test_spend_uses_the_billed_multiplier(service, overrides, query):
    (bid,) = shade_bids(service, **overrides)
    service.send_notice("billing", get_bid_id(bid), **query)
    assert service.get_stats()["spend"] == pytest.approx(10 * bid["price"] / 1000)


@pytest.mark.parametrize(
    ("sites", "placements"),
    [
        ([{"page": "https://a.example/x"}, {"page": "https://b.example/x"}], 2),
        ([{"domain": "WWW.News.example"}, {"domain": "news.example"}], 1),
    ],
)
def test_placement_uses_the_normalized_host(service, sites, placements):
    for site in sites:
        shade_bids(service, imp={"tagid": "top"}, site=site)
    assert len(service.get_stats()["placements"]) == placements


def test_empty_array_is_accepted_as_an_empty_object(service):
    assert shade_bids(service, device={"geo": []}, site=[])[0]["price"] < 2
