"""The stratified comparison of arms, without a service."""

import math

import numpy as np
import pytest

from bidshade.experiments.arm_comparison import ArmComparison, OutcomeSums
from bidshade.experiments.savings import saving_to_json

TREATMENT, CONTROL = 1, 2


def create_sums(auction_count, win_count, surplus, surplus_squared):
    return OutcomeSums(
        auction_count=auction_count,
        known_count=auction_count,
        recorded_win_count=win_count,
        surplus=surplus,
        surplus_squared=surplus_squared,
    )


def create_unit_variance_sums(auction_count, mean):
    return create_sums(auction_count, auction_count, auction_count * mean, auction_count * (mean**2 + 1))


def compare_one_stratum(treatment, control):
    return ArmComparison({(0, TREATMENT): treatment, (0, CONTROL): control}, {TREATMENT}, {CONTROL})


@pytest.mark.parametrize(("win_rate", "sigma"), [(0.5, 0.3), (0.05, 1.0), (0.01, 1.5)])
def test_repeated_testing_of_equal_arms_rarely_gives_a_verdict(win_rate, sigma):
    rng, verdict_count = np.random.default_rng(0), 0
    for _ in range(100):
        totals = np.zeros((2, 4))
        for minute in range(200):
            for total, traffic_fraction in zip(totals, (0.9, 0.1), strict=True):
                auction_count = rng.poisson(traffic_fraction * (100 + 10 * minute))
                surplus = rng.lognormal(0, sigma, rng.binomial(auction_count, win_rate))
                total += (auction_count, len(surplus), surplus.sum(), surplus @ surplus)
            if compare_one_stratum(*(create_sums(*total) for total in totals.tolist())).verdict:
                verdict_count += 1
                break
    assert verdict_count <= 5


def test_seconds_to_verdict_is_accurate_within_two_percent():
    def compare_at_size(control_count):
        return compare_one_stratum(
            create_unit_variance_sums(9 * control_count, 1.05), create_unit_variance_sums(control_count, 1.0)
        )

    growth = 1 + compare_at_size(1_000).estimate_seconds_to_verdict(60) / 60
    assert compare_at_size(math.ceil(1_020 * growth)).verdict == "better"
    assert not compare_at_size(int(980 * growth)).verdict


def test_differences_between_strata_are_not_a_saving():
    sums = {
        (0, TREATMENT): create_unit_variance_sums(900, 5.0),
        (0, CONTROL): create_unit_variance_sums(100, 5.0),
        (1, TREATMENT): create_unit_variance_sums(100, 1.0),
        (1, CONTROL): create_unit_variance_sums(900, 1.0),
        (2, TREATMENT): create_unit_variance_sums(50, 9.0),  # excluded, since it has no control
    }
    saving = saving_to_json(ArmComparison(sums, {TREATMENT}, {CONTROL}), tick=0.01)
    assert (saving["total"], saving["auctions"], saving["left_out"]) == (0, 1_000, 50)
