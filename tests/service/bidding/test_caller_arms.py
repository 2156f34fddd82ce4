"""The caller's own `arm`, and its effect on the saving, the guard and the rollout."""

import random

import pytest
from simulated_service import SimulatedService

from bidshade import InputError

CONFIG = """
holdout = 0.5
[arms.half]
policy = "fixed-ratio:ratio=0.5"
[arms.low]
policy = "fixed-ratio:ratio=0.25"
"""


def run_auctions(service, count, value, market_price, **body):
    rng = random.Random(count)
    for index in range(count):
        reply = service.request_bid(value, current_bid=0.75 * value, **body)
        service.send_notice("win" if reply["price"] >= market_price * rng.uniform(0.5, 1.5) else "loss", reply["id"])
        service.advance_clock(index % 100 == 0)


@pytest.mark.parametrize(
    ("rollout", "arm", "expected"),
    [
        ({}, "low", ("low", 1, None)),
        ({}, "holdout", ("holdout", 3, None)),
        ({"mode": "off"}, "low", ("not-rolled-out", 3, None)),
        ({"share": 0}, "holdout", ("not-rolled-out", 3, None)),
        ({"mode": "shadow"}, "low", ("shadow", 3, 1)),
        ({"mode": "shadow", "explore": 1}, "holdout", ("not-rolled-out", 3, None)),
    ],
    ids=str,
)
def test_requested_arm_is_subject_to_the_rollout(tmp_path, rollout, arm, expected):
    with SimulatedService(tmp_path, CONFIG) as service:
        service.post("/v1/rollout", **rollout)
        for _ in range(20):
            routed = service.post("/v1/route", arm=arm, offers={"a": {"value": 4, "current_bid": 3}})
            for reply in service.request_bid(4, current_bid=3, arm=arm), routed:
                assert (reply["arm"], reply["price"], reply.get("would_bid")) == expected


def test_invalid_arm_is_rejected(tmp_path):
    with SimulatedService(tmp_path, CONFIG) as service:
        for arm in ("unknown", "shadow", ""):
            with pytest.raises(InputError, match="arm must be one of half, low, holdout"):
                service.request_bid(arm=arm)
        with pytest.raises(InputError, match="arm must be one of"):
            service.post("/v1/openrtb", request={"id": "r", "imp": [{"id": "1"}]}, arm="unknown")
        with pytest.raises(InputError, match="the same arm"):
            service.post("/v1/route", arm="low", offers={"a": {"value": 4, "arm": "half"}})
        with pytest.raises(InputError, match="require offers"):
            service.post("/v1/route", arm="low", exchanges=["a"])


def test_nonrandom_assignment_changes_no_comparison_and_no_guard(tmp_path):
    with SimulatedService(tmp_path, f"caller_arms_are_random = false\n{CONFIG}[rollout]\nguard = true") as service:
        run_auctions(service, 400, 4, 0.5)
        before = service.get_stats()
        run_auctions(service, 1_000, 40, 0.5, arm="holdout")
        run_auctions(service, 1_000, 4, 9, arm="half")
        service.advance_clock(3)
        after = service.get_stats()
        assert before["saving"] and after["guarded"] == []
        for name in ("saving", "arm_comparisons"):
            assert after[name] == before[name]
        assert after["arms"]["half"]["auctions"] == before["arms"]["half"]["auctions"] + 1_000
        assert after["caller_arms"] == {"auctions": 2_000, "not_compared": 2_000}


def test_random_assignment_is_compared_and_guarded(tmp_path):
    with SimulatedService(tmp_path, CONFIG + "[rollout]\nguard = true") as service:
        for count in range(100, 106):
            for arm in ("holdout", "low"):
                run_auctions(service, count, 4, 2, arm=arm)
        service.advance_clock(3)
        stats = service.get_stats()
        assert stats["saving"]["surplus_per_auction"] < 0 and stats["guarded"] == ["low"]
        assert stats["caller_arms"]["not_compared"] == 0
        assert service.request_bid(arm="low")["arm"] == "not-rolled-out"
