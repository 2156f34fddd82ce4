"""Win, loss and billing notices: deduplication, price validation and id authentication."""

import base64
import hmac
import re
from concurrent.futures import ThreadPoolExecutor

import pytest


def encrypt_price(micros, integrity_key=b"i" * 32):
    """Encrypt a price in Google's format, with the test server's keys."""
    nonce, plaintext = bytes(range(16)), micros.to_bytes(8)
    ciphertext = bytes(a ^ b for a, b in zip(plaintext, hmac.digest(b"e" * 32, nonce, "sha1"), strict=False))
    signature = hmac.digest(integrity_key, plaintext + nonce, "sha1")[:4]
    return base64.urlsafe_b64encode(nonce + ciphertext + signature).decode().rstrip("=")


@pytest.mark.parametrize(
    "price", ["${AUCTION_PRICE}", "%24%7BAUCTION_PRICE%7D", "%2524%257BAUCTION_PRICE%257D", "", "UNKNOWN"]
)
def test_win_with_an_unexpanded_price_macro_is_charged_the_bid(half_ratio_server, get_metric_delta, price):
    id = half_ratio_server.request_bid(4)["id"]
    assert half_ratio_server.http.get(f"/v1/notice/win?id={id}&price={price}").status_code == 200
    assert (
        get_metric_delta("wins"),
        get_metric_delta("spend"),
        get_metric_delta("notices_refused", "refused_price"),
    ) == (1, 0.002, 0)


def test_audit_notice_is_not_a_win(half_ratio_server, get_metric_delta):
    assert half_ratio_server.send_notice("win", half_ratio_server.request_bid()["id"], price="AUDIT") == 200
    assert get_metric_delta("wins") == get_metric_delta("spend") == 0


def test_duplicate_notices_are_counted_once(half_ratio_server, get_metric_delta):
    id = half_ratio_server.request_bid(4)["id"]
    with ThreadPoolExecutor(5) as pool:
        statuses = set(pool.map(lambda kind: half_ratio_server.send_notice(kind, id), ["win"] * 2 + ["billing"] * 3))
    assert statuses == {200}
    assert (get_metric_delta("wins"), get_metric_delta("spend")) == (1, 0.002)


@pytest.mark.parametrize("kinds", [("loss", "win"), ("billing", "loss")])
def test_win_overrides_a_loss(half_ratio_server, get_metric_delta, kinds):
    id = half_ratio_server.request_bid(4)["id"]
    for kind in kinds:
        half_ratio_server.send_notice(kind, id)
    assert (get_metric_delta("wins"), get_metric_delta("losses"), get_metric_delta("spend")) == (1, 0, 0.002)


def test_spend_is_recorded_at_billing_if_billing_is_enabled(half_ratio_server, get_metric_delta):
    id = half_ratio_server.request_bid(4, exchange="billed")["id"]
    half_ratio_server.send_notice("win", id, price=2)
    assert (get_metric_delta("wins"), get_metric_delta("spend")) == (1, 0)
    half_ratio_server.send_notice("billing", id, price=1.8)
    assert (get_metric_delta("wins"), get_metric_delta("spend")) == (1, 0.0018)


def test_unauthenticated_price_does_not_lower_the_budget_charge(half_ratio_server, get_metric_delta):
    bid = half_ratio_server.request_bid(4.74, campaign="capped")
    assert get_metric_delta("budgets", "capped", "held") == 0.00237
    half_ratio_server.send_notice("win", bid["id"], price="2.30")
    assert get_metric_delta("spend") == 0.0023
    assert get_metric_delta("budgets", "capped", "held") == 0
    assert get_metric_delta("budgets", "capped", "spent") == 0.00237


def test_loss_notice_releases_the_reservation(half_ratio_server, get_metric_delta):
    half_ratio_server.send_notice("loss", half_ratio_server.request_bid(4, campaign="capped")["id"], loss=102)
    assert get_metric_delta("budgets", "capped", "held") == get_metric_delta("budgets", "capped", "spent") == 0


@pytest.mark.parametrize("price", ["2600", "2600000", "0.0026", "0", "-1", "nan", "inf", "1e999", "2,6"])
def test_invalid_price_is_rejected_and_the_win_is_counted(half_ratio_server, get_metric_delta, price):
    assert half_ratio_server.send_notice("win", half_ratio_server.request_bid(5.2)["id"], price=price) == 200
    assert (
        get_metric_delta("wins"),
        get_metric_delta("spend"),
        get_metric_delta("notices_refused", "refused_price"),
    ) == (1, 0.0026, 1)


@pytest.mark.parametrize("filler", ["%25", "1", "+"])
def test_very_long_price_is_rejected_without_blocking(half_ratio_server, get_metric_delta, filler):
    half_ratio_server.http.get(f"/v1/notice/win?id={half_ratio_server.request_bid()['id']}&price={filler * 20_000}x")
    assert get_metric_delta("notices_refused", "refused_price") == 1


def test_min_to_win_is_rejected_if_the_price_has_the_wrong_unit(half_ratio_server, get_metric_delta):
    half_ratio_server.send_notice("win", half_ratio_server.request_bid(5.2)["id"], price="0.0026", min_to_win="0.0021")
    assert get_metric_delta("notices_refused", "refused_min_to_win") == 1


def test_configured_price_unit_is_converted(half_ratio_server, get_metric_delta):
    half_ratio_server.send_notice("win", half_ratio_server.request_bid(5.2, exchange="micros")["id"], price=2_500_000)
    assert get_metric_delta("spend") == 0.0025


@pytest.mark.parametrize(
    ("price", "charged"), [(encrypt_price(1_500), 0.0015), (encrypt_price(1_500, b"forger"), 0.002), ("1.5", 0.002)]
)
def test_encrypted_price_lowers_the_charge_only_if_signed(half_ratio_server, get_metric_delta, price, charged):
    half_ratio_server.send_notice(
        "win", half_ratio_server.request_bid(4, exchange="google", campaign="capped")["id"], price=price
    )
    assert get_metric_delta("spend") == get_metric_delta("budgets", "capped", "spent") == charged


@pytest.mark.parametrize(("status", "wins", "losses"), [(1, 1, 0), (79, 0, 1), (10, 0, 1), (83, 0, 0)])
def test_google_feedback_is_read_from_a_later_request(half_ratio_server, get_metric_delta, status, wins, losses):
    request = {"id": "r", "at": 1, "imp": [{"id": "1"}]}
    response = {"seatbid": [{"bid": [{"impid": "1", "price": 4}]}]}
    reply = half_ratio_server.post("/v1/openrtb", request=request, response=response, exchange="google")
    token = reply["seatbid"][0]["bid"][0]["ext"]["event_notification_token"]
    feedback = {"creative_status_code": status, "minimum_bid_to_win": 2, "event_notification_token": token}
    request["ext"] = {"bid_feedback": [feedback, feedback, {"event_notification_token": {"payload": "x"}}, 7]}
    assert half_ratio_server.post("/v1/openrtb", request=request, response={}, exchange="google") == {}
    assert (get_metric_delta("wins"), get_metric_delta("losses")) == (wins, losses)


def test_bid_ids_are_short_url_safe_and_opaque(half_ratio_server):
    first, second = (half_ratio_server.request_bid()["id"] for _ in range(2))
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", first)
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 16


def test_forged_ids_are_rejected(half_ratio_server, get_metric_delta):
    id = half_ratio_server.request_bid()["id"]
    altered_ids = [id[:index] + "AB"[id[index] == "A"] + id[index + 1 :] for index in (0, 20, 63)]
    for forged_id in (
        *altered_ids,
        id[:-1],
        id + "A",
        "",
        "é",
        half_ratio_server.post("/v1/route", exchanges=["a"])["id"],
    ):
        assert half_ratio_server.send_notice("win", forged_id) == 404
        assert half_ratio_server.http.post("/v1/feedback", json={"id": forged_id, "won": True}).status_code == 404
    assert get_metric_delta("wins") == get_metric_delta("spend") == 0
