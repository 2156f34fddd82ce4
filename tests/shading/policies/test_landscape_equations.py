"""Tests of the `landscape` kernels against a NumPy reference implementation."""

import numpy as np
import pytest
from shading.policies.landscape_equations import PRICES, REFERENCE_CONSTANTS, ReferenceLandscape

from bidshade import Shader
from bidshade.core.categories import hash_feature_name
from bidshade.core.numeric_features import get_name_bits
from bidshade.shading.policies.landscape import groups
from bidshade.shading.runtime.runner import get_runner

DISABLED, TICK, OUTCOME_COUNT, PAIR = 1e9, 0.01, 500, ("device", "country")
DISABLED_MECHANISMS = {
    "market_prior_wins": DISABLED, "max_missing_wins": DISABLED, "change_threshold": DISABLED,
    "screening_rate": 0, "effective_value_noise": 0, "probe_fraction": 0,
}  # fmt: skip
# The default rates have no measurable effect within OUTCOME_COUNT outcomes.
FAST_DRIFT = {
    "term_drift": 3e-4,
    "weight_drift": 1e-3,
    "curve_drift": 1e-3,
    "prior_decay": 0.2,
    "drift_prior_information": 1e-3,
}


def generate_auctions():
    """Yield (auction, minimum to win, row weight), with prices in ticks."""
    rng = np.random.default_rng(0)
    for _ in range(OUTCOME_COUNT):
        placement, device, country = rng.integers([4, 2, 3]).tolist()
        value, floor = int(rng.choice([70, 95, 130, 180, 240])), int(rng.choice([0, 0, 20, 45]))
        median = 25 * 1.3**placement * (1.8 if device == country else 1) * (value / 130) ** 0.5
        min_to_win = max(round(median * rng.lognormal(0, 0.6)), floor, 1)
        features = {"device": f"d{device}", "country": f"c{country}"}
        yield (value, floor, f"p{placement}", features), min_to_win, float(rng.choice([1, 1, 1, 4]))


def add_pair(arrays, names):
    state = arrays.policy_state.view(np.recarray)[0]
    slots = [state.group_name_hashes.tolist().index(get_name_bits(hash_feature_name(name))) for name in names]
    state.pair_parents[0], state.pair_count = groups.FIRST_FEATURE_GROUP + np.array(slots), 1
    groups.reset_group(state.groups[groups.FIRST_PAIR_GROUP], arrays.constants.view(np.recarray)[0], groups.PAIR)


@pytest.mark.parametrize("constants", [{}, FAST_DRIFT], ids=["defaults", "fast-drift"])
@pytest.mark.parametrize("has_min_to_win", [False, True], ids=["win-loss", "min-to-win"])
def test_kernels_match_reference_implementation(has_min_to_win, constants, monkeypatch):
    for name, constant in constants.items():
        monkeypatch.setattr(REFERENCE_CONSTANTS, name, constant)
    shader, reference = Shader("landscape:optimism=0"), ReferenceLandscape()
    runner = get_runner(shader)
    runner.arrays.set_constants(DISABLED_MECHANISMS | constants)
    # `update_curves_from_min_to_win` approximates exp.
    tolerance = 5e-3 if has_min_to_win else 2e-4
    for index, (auction, min_to_win, weight) in enumerate(generate_auctions()):
        if index == 1:  # a feature has no group until its first outcome
            add_pair(runner.arrays, PAIR)
            reference.pairs.append(PAIR)
        value, floor, placement, features = auction
        prediction, is_allowed = reference.predict_win_curve(*auction), (max(floor, 1) <= PRICES) & (value >= PRICES)
        prices, expected = PRICES[is_allowed], prediction.win_probabilities[is_allowed]
        batch = runner.prepare_auctions([value * TICK], placement, floor * TICK, features)
        actual = runner.predict_win_probabilities(batch, prices[None] * TICK)[0]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, err_msg=f"auction {index}")

        bid = shader.bid(value * TICK, placement, floor * TICK, features)
        ticks, surpluses = round(bid.price / TICK), (value - prices) * expected
        assert surpluses[prices == ticks].item() == pytest.approx(surpluses.max(), rel=2e-3), index

        won = ticks >= min_to_win
        shader.observe(bid, won, min_to_win * TICK if has_min_to_win else None, weight=weight)
        reference.update_model(prediction, ticks, won, weight, min_to_win if has_min_to_win else None)

    assert prediction.curves and groups.PAIR in [term.group.kind for term in prediction.terms]
