"""Score policies in simulated markets against the optimal bids.

Bids are scored by their expected surplus under the true win curve, so auction results add no sampling noise.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.backtest.markets.auctions import SHOCKED_PLACEMENT_INDEX, AuctionGenerator, SimulatedAuctions
from bidshade.backtest.markets.bidding import (
    FEEDBACK_MODES,
    LOSSES_ONLY,
    SOME_EXCHANGES,
    WINS_ONLY,
    get_serve_rates,
    prepare_auctions,
    simulate_bids,
)
from bidshade.backtest.markets.presets import PRESETS
from bidshade.backtest.markets.prices import TICKS_PER_UNIT, FloatArray, compute_expected_surplus, compute_optimal_bids
from bidshade.backtest.markets.reactions import AdaptiveFloor, Reaction, ShadingCompetitors
from bidshade.backtest.markets.settings import Market
from bidshade.backtest.replay.config import MIN_TO_WIN, WIN_LOSS
from bidshade.core.errors import InputError
from bidshade.core.spec import parse_spec
from bidshade.core.validation import validate_integer, validate_number
from bidshade.shading.registry import POLICIES
from bidshade.shading.shader import Shader

RECOVERY_SURPLUS_FRACTION = 0.95
RECOVERY_WINDOW_SIZE = 500
_PRE_SHOCK_AUCTION_COUNT = 5000
_SCORED_ROW_COUNT = 50_000  # finding an optimal bid is slower than bidding, so longer runs are sampled evenly
_REACTION_INTERVAL_ROWS = 1000


@dataclass(frozen=True)
class Scenario:
    """A simulated market, and the feedback that a policy receives in it.

    Parameters
    ----------
    market : Market
        The market. `market.informed` must be 0.
    feedback : str, default "win-loss"
        When the minimum to win is reported: "win-loss" (never), "min-to-win" (always), "some-exchanges" (by every
        second exchange), "losses-only" or "wins-only".
    delay : int, default 0
        Auctions between a bid and its feedback, >= 0.
    reaction : callable, optional
        A class from `markets.reactions` that adapts the market to the policy's bids. It excludes a delay and a shock.
    late_wins : float, default 0
        From 0 to 1. If positive, only this fraction of wins is delayed, and each counts as lost until it arrives.

    Raises
    ------
    InputError
        If a parameter is out of range, or the combination is not supported.
    """

    market: Market
    feedback: str = WIN_LOSS
    delay: int = 0
    reaction: Callable[[AuctionGenerator], Reaction] | None = None
    late_wins: float = 0.0

    def __post_init__(self) -> None:
        if self.feedback not in FEEDBACK_MODES:
            raise InputError(f"feedback must be one of {', '.join(FEEDBACK_MODES)}, got {self.feedback!r}")
        validate_number(self.late_wins, "late_wins", 0, 1)
        if self.market.informed:
            raise InputError(
                f"market.informed must be 0 to compute optimal bids, got {self.market.informed}; use replay"
            )
        validate_integer(self.delay, "delay", 0)
        if self.reaction and (self.delay or self.market.shock != 1):
            raise InputError(f"a reaction needs delay 0 and market.shock 1, got {self.delay} and {self.market.shock}")
        if self.market.shock != 1 and self.market.shock_row_index == self.market.rows:
            raise InputError(f"market.shock_at must fall before the last auction, got {self.market.shock_at}")


_SMALL_MARKET = replace(PRESETS["calm"], placements=30)

SCENARIOS: dict[str, Scenario] = {
    **{name: Scenario(PRESETS[name]) for name in ("default", "prices-double", "prices-halve", "daily-cycles")},
    **{name: Scenario(PRESETS[name]) for name in ("drifting", "long-tail", "rarely-won")},
    "late-feedback": Scenario(PRESETS["default"], delay=10_000),
    **{feedback: Scenario(PRESETS["default"], feedback) for feedback in (MIN_TO_WIN, SOME_EXCHANGES, LOSSES_ONLY)},
    # Here `price` is the competitors' value, so it is set higher to offset their shading.
    "shading-rivals": Scenario(replace(_SMALL_MARKET, price=1.5, value_ratio=1.5), reaction=ShadingCompetitors),
    "chasing-floor": Scenario(_SMALL_MARKET, reaction=AdaptiveFloor),
    **{name: Scenario(PRESETS[name]) for name in ("thin", "thin-sellers", "tight")},
    "two-stage": Scenario(PRESETS["two-stage"], MIN_TO_WIN),
    "two-stage-wins-only": Scenario(PRESETS["two-stage"], WINS_ONLY),
    "late-wins": Scenario(PRESETS["default"], delay=2_000, late_wins=0.3),
}


@dataclass(frozen=True)
class Score:
    """One policy's result. In a market with a shock, it covers the shocked placement after the shock.

    Attributes
    ----------
    policy : str
        The policy spec.
    regret : float
        Fraction of the optimal expected surplus that was missed.
    surplus : float
        Expected surplus per 1000 auctions, in currency units.
    regret_before_shock : float or None
        Regret on the shocked placement's last 5000 auctions before the shock. None without a shock.
    recovery : int or None
        Auctions after the shock until the last 500 earn 95% of the optimal surplus. None if they never do.
    """

    policy: str
    regret: float
    surplus: float
    regret_before_shock: float | None = None
    recovery: int | None = None


def score_policies(scenario: Scenario, policies: Iterable[str], seed: int = 0) -> Iterator[Score]:
    """Run each policy from a cold start in a scenario, and score it against the optimal bids.

    Parameters
    ----------
    scenario : Scenario
        The market and its feedback. Unless it has a reaction, all policies get the same auctions.
    policies : iterable of str
        Policy specs. With "win-loss" feedback, those that need the minimum to win are skipped.
    seed : int, default 0
        Random seed of the market and of each policy, >= 0.

    Returns
    -------
    Iterator of Score
        One per policy that is not skipped, computed lazily.

    Raises
    ------
    InputError
        If a policy spec or `seed` is invalid.
    """
    eligible_policies = [
        policy
        for policy in policies
        if scenario.feedback != WIN_LOSS or not parse_spec(policy, POLICIES)[0].needs_min_to_win
    ]
    if scenario.reaction:
        return (_score_in_reactive_market(scenario, policy, seed) for policy in eligible_policies)
    return _score_in_shared_market(scenario, eligible_policies, seed)


def count_recovery_auctions(surplus: FloatArray, optimal: FloatArray) -> int | None:
    """Count auctions until a window of RECOVERY_WINDOW_SIZE earns RECOVERY_SURPLUS_FRACTION of `optimal`, or None."""
    cumulative_excess = np.concatenate([[0.0], np.cumsum(surplus - RECOVERY_SURPLUS_FRACTION * optimal)])
    is_recovered = cumulative_excess[RECOVERY_WINDOW_SIZE:] >= cumulative_excess[:-RECOVERY_WINDOW_SIZE]
    return RECOVERY_WINDOW_SIZE + int(is_recovered.argmax()) if is_recovered.any() else None


def _score_in_shared_market(scenario: Scenario, policies: list[str], seed: int) -> Iterator[Score]:
    market, generator = scenario.market, AuctionGenerator(scenario.market, seed)
    # Use a single chunk, because delayed feedback may refer to any earlier auction.
    (chunk,) = generator.generate_chunks(market.rows)
    auctions = prepare_auctions(Shader("unshaded"), chunk, generator, scenario.feedback, scenario.late_wins)
    indices = _select_scored_rows(chunk, market)
    truth, is_shocked = chunk.ground_truth[indices], chunk.row_indices[indices] >= market.shock_row_index
    serve_rates = get_serve_rates(chunk)[indices]
    optimal = _compute_optimal_surplus(truth) * serve_rates
    for policy in policies:
        bids = simulate_bids(Shader(policy, seed), auctions, scenario.delay)
        surplus = serve_rates * compute_expected_surplus(truth, bids[indices])
        if market.shock == 1:
            yield Score(policy, *_compute_regret_and_surplus(surplus, optimal))
        else:
            yield Score(
                policy,
                *_compute_regret_and_surplus(surplus[is_shocked], optimal[is_shocked]),
                regret_before_shock=_compute_regret_and_surplus(surplus[~is_shocked], optimal[~is_shocked])[0],
                recovery=count_recovery_auctions(surplus[is_shocked], optimal[is_shocked]),
            )


def _score_in_reactive_market(scenario: Scenario, policy: str, seed: int) -> Score:
    assert scenario.reaction
    shader, generator = Shader(policy, seed), AuctionGenerator(scenario.market, seed)
    react, surplus, optimal = scenario.reaction(generator), [], []
    for chunk in generator.generate_chunks(_REACTION_INTERVAL_ROWS):
        bids = simulate_bids(shader, prepare_auctions(shader, chunk, generator, scenario.feedback), 0)
        indices = _select_scored_rows(chunk, scenario.market)
        truth, serve_rates = chunk.ground_truth[indices], get_serve_rates(chunk)[indices]
        surplus.append(serve_rates * compute_expected_surplus(truth, bids[indices]))
        optimal.append(serve_rates * _compute_optimal_surplus(truth))
        react(chunk, bids)
    return Score(policy, *_compute_regret_and_surplus(np.concatenate(surplus), np.concatenate(optimal)))


def _select_scored_rows(chunk: SimulatedAuctions, market: Market) -> NDArray[np.intp]:
    """Return the indices to score: an even sample, or the shocked placement's rows from shortly before the shock."""
    if market.shock == 1:
        return np.flatnonzero(chunk.row_indices % max(1, market.rows // _SCORED_ROW_COUNT) == 0)
    indices = np.flatnonzero(chunk.placement_indices == SHOCKED_PLACEMENT_INDEX)
    pre_shock_count = np.count_nonzero(chunk.row_indices[indices] < market.shock_row_index)
    return indices[max(0, pre_shock_count - _PRE_SHOCK_AUCTION_COUNT) :]


def _compute_optimal_surplus(truth: NDArray[Any]) -> FloatArray:
    return compute_expected_surplus(truth, compute_optimal_bids(truth))


def _compute_regret_and_surplus(surplus: FloatArray, optimal: FloatArray) -> tuple[float, float]:
    if not optimal.any():
        return 0.0, 0.0
    return float(1 - surplus.sum() / optimal.sum()), float(surplus.mean() / TICKS_PER_UNIT)
