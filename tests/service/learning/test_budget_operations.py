"""Reconciling, restoring and monitoring a budget through the service."""

import json
import random

import pytest
from fleet.fixtures import REDIS_SERVER_PATH, RedisProcess
from simulated_service import MIDNIGHT_TIMESTAMP, SimulatedService

from bidshade import InputError
from bidshade.service.storage.store import StoreError

NOON = MIDNIGHT_TIMESTAMP + 43_200
CONFIG = 'policy = "fixed-ratio:ratio=0.5"\nholdout = 0\n[exchanges.default]\ntimeout = 2\n[budgets.c]\namount = 100\n'


def place_bids(service, seconds, is_reported=True, win_rate=0.3, exchange="adx", **query):
    """Place 20 bids of 1.00 per second and return the ids of the wins. Send win notices if `is_reported`."""
    rng, win_ids = random.Random(service.now), []
    for _ in range(20 * seconds):
        bid = service.request_bid(2.0, campaign="c", exchange=exchange)
        if bid["id"] and rng.random() < win_rate:
            win_ids.append(bid["id"])
            if is_reported:
                service.send_notice("win", bid["id"], **query)
        service.advance_clock(0.05)
    return win_ids


def get_problems(service):
    return {problem["kind"]: problem for problem in service.get("/healthz")["problems"]}


@pytest.mark.skipif(
    REDIS_SERVER_PATH is None, reason="redis-server, or the program that REDIS_SERVER names, is not on PATH"
)
def test_reconciliation_is_idempotent_durable_and_reaches_every_instance(tmp_path):
    with RedisProcess(tmp_path / "redis") as redis:
        with SimulatedService(tmp_path, CONFIG, NOON, redis.url) as service:
            place_bids(service, 10)
            report = {"campaign": "C", "spent": 7.5, "until": service.now + 1, "exchange": "adx"}
            service.advance_clock(2)
            later_win_count = len(place_bids(service, 5))
            for _ in range(3):  # to each instance, and once more
                assert service.post("/v1/budgets/reconcile", **report)["c"]["spent"] > 7.5
            expected = pytest.approx(7.5 + later_win_count / 1000, abs=0.003)
            assert [service.get("/v1/budgets")["c"]["spent"] for _ in range(2)] == [expected] * 2
        with SimulatedService(tmp_path, CONFIG, service.now, redis.url) as service:
            assert service.get("/v1/budgets")["c"]["exchanges"]["adx"]["confirmed"] == expected


@pytest.mark.parametrize(
    ("change", "message"), [({"campaign": "other"}, "has no budget"), ({"until": NOON + 600}, "in the future")]
)
def test_invalid_reconciliation_is_rejected(tmp_path, change, message):
    with SimulatedService(tmp_path, CONFIG, NOON) as service, pytest.raises(InputError, match=message):
        service.post("/v1/budgets/reconcile", **{"campaign": "c", "spent": 1, "until": NOON} | change)


def test_feedback_outage_raises_alert_then_note_until_reconciled(tmp_path):
    with SimulatedService(tmp_path, CONFIG + "period = 3600", MIDNIGHT_TIMESTAMP + 1_800) as service:
        win_count = len(place_bids(service, 120))
        missing_count = len(place_bids(service, 45, is_reported=False))
        problem = get_problems(service)["unreported_wins"]
        assert "adx" in problem["cause"] and problem["spend"]["exchanges"]["adx"]["presumed"] > 0
        win_count += len(place_bids(service, 45))
    with SimulatedService(tmp_path, service.config, service.now) as service:
        health = service.get("/healthz")
        (note,) = health["notes"]
        assert health["status"] == "ok" and "adx" in note["cause"] and "/v1/budgets/reconcile" in note["remedy"]
        assert note["spend"]["presumed"] == pytest.approx(missing_count / 1000, rel=0.2)
        metrics = service._loop.run_until_complete(next(service._route_tables)["GET", "/metrics"].handler({})).decode()
        assert 'bidshade_budget_spend{campaign="c",exchange="adx",kind="presumed"} 0.' in metrics
        spent = (win_count + missing_count) / 1000
        service.post("/v1/budgets/reconcile", campaign="c", spent=spent, until=service.now + 1, exchange="adx")
        service.advance_clock(1)
        assert service.get("/healthz")["notes"] == []
        assert [service.get("/v1/budgets")["c"][name] for name in ("spent", "held")] == pytest.approx([spent, 0])


def test_lossless_storage_outage_raises_no_budget_alert(tmp_path):
    def raise_store_error(*batches):
        raise StoreError("the disk is full")

    with SimulatedService(tmp_path, CONFIG + "period = 3600", MIDNIGHT_TIMESTAMP + 1_800) as service:
        place_bids(service, 60)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(service._stores[0], "append", raise_store_error)
            retried_ids = place_bids(service, 20, is_reported=False)
        for second in range(60):
            place_bids(service, 1)
            for bid_id in retried_ids if second == 10 else ():
                service.send_notice("win", bid_id)
            assert "unreported_wins" not in get_problems(service)
        assert len(retried_ids) > 50 and service.get("/v1/budgets")["c"]["presumed"] == 0


def test_gap_after_backup_restore_is_charged_at_planned_rate_until_reconciled(tmp_path):
    (restore_directory := tmp_path / "restored").mkdir()
    with SimulatedService(tmp_path, CONFIG, MIDNIGHT_TIMESTAMP + 21_600) as service:
        spent = len(place_bids(service, 5)) / 1000
        service.get_stats()
        service._loop.run_until_complete(
            service.nodes[0].checkpoints.write_backup(str(restore_directory / "state.sqlite"))
        )
    for now in (NOON, NOON + 600):  # a second start charges nothing more
        with SimulatedService(restore_directory, CONFIG, now) as service:
            budget = service.get("/v1/budgets")["c"]
            assert (budget["spent"], budget["presumed"]) == (pytest.approx(spent), pytest.approx(25, rel=0.01))
            assert "/v1/budgets/reconcile" in get_problems(service)["restored_backup"]["remedy"]
    with SimulatedService(restore_directory, CONFIG, NOON + 700) as service:
        budget = service.post("/v1/budgets/reconcile", campaign="c", spent=20, until=NOON + 700)["c"]
        service.advance_clock(1)
        assert (budget["spent"], budget["held"], get_problems(service)) == (20, 0, {})


@pytest.mark.parametrize("setting", ["", "trusted_prices = false", "trusted_prices = true"])
def test_health_reports_prices_below_the_charge_and_names_the_setting(tmp_path, setting):
    with SimulatedService(tmp_path, CONFIG.replace("timeout = 2", setting), NOON) as service:
        win_count = len(place_bids(service, 10, price=0.8))
        spent, problem = (service.get("/v1/budgets")["c"]["spent"], get_problems(service).get("untrusted_prices"))
    assert spent == pytest.approx(win_count / 1000 * (0.8 if "true" in setting else 1))
    assert problem is None if setting else "20.0% less" in problem["cause"] and "trusted_prices" in problem["remedy"]


def test_health_suggests_the_billing_setting_where_half_of_the_wins_are_billed(tmp_path):
    with SimulatedService(tmp_path, CONFIG, NOON) as service:
        for _ in range(40):
            for bid_id in place_bids(service, 1)[::2]:
                service.send_notice("billing", bid_id)
        assert "billing = true" in get_problems(service)["unbilled_wins"]["remedy"]


def test_guaranteed_deal_is_not_paced_and_stops_at_budget_amount(tmp_path):
    deal = {"id": "d", "guar": 1, "at": 3, "bidfloor": 2.0}
    request = {"id": "r", "imp": [{"id": "1", "banner": {"w": 300, "h": 250}, "pmp": {"deals": [deal]}}]}
    response = {"id": "r", "seatbid": [{"bid": [{"id": "b", "impid": "1", "price": 2.0, "dealid": "d", "cid": "c"}]}]}
    with SimulatedService(tmp_path, CONFIG.replace("100", "0.5"), MIDNIGHT_TIMESTAMP + 60) as service:
        has_bid = []
        for _ in range(300):
            seats = service.post("/v1/openrtb", request=request, response=response)["seatbid"]
            has_bid.append(bool(seats))
            for seat in seats:
                service.send_notice("win", seat["bid"][0]["ext"]["bidshade"]["id"])
            service.advance_clock(0.2)
        assert service.get("/v1/budgets")["c"]["spent"] == pytest.approx(0.002 * sum(has_bid))
    assert all(has_bid[:240]) and sum(has_bid) <= 250


def test_budget_with_end_time_set_through_api_stops_bidding(tmp_path):
    with SimulatedService(tmp_path, CONFIG, NOON) as service:
        service.post("/v1/budgets", campaign="c", end=int(NOON + 5), max_overspend=0.5)
        assert service.post("/v1/budgets", campaign="c", amount=10)["c"]["hard_limit"] == 15
        assert len(place_bids(service, 10, win_rate=1)) == pytest.approx(100, abs=1)
        assert "ended" in json.dumps(service.get("/v1/budgets"))


def test_new_budget_starts_from_service_traffic_profile(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        for day in range(2):
            for quarter in range(40):  # until 10:00
                service.simulate_suspension(MIDNIGHT_TIMESTAMP + day * 86_400 + quarter * 900 - service.now)
                service.advance_clock(5)
                service.request_bid()
                service.advance_clock(1)
                service.request_bid(campaign="c" if day == 1 and quarter >= 19 else None)
                service.advance_clock(1)
                if (day, quarter) == (1, 20):
                    assert service.get("/v1/budgets")["c"]["planned"] == pytest.approx(50, abs=3)
                    break
