"""The hyperparameters of `landscape`. One set is used for all markets, and is saved with each model.

`benchmarks/tune_constants.py` tunes them. Levels and their variances are in log-odds. "Information" is Fisher
information: the sum of p (1 - p) over outcomes with win probability p.
"""

from typing import Any

CONSTANTS: dict[str, Any] = {
    # The prior curve. Its level is the log-odds at a price of exp(log_pivot_ratio) times the typical value.
    "log_pivot_ratio": -0.55,
    "prior_level": 2.0,
    "prior_slope": 2.3,
    "prior_value_weight": 1.8,
    "prior_floor_log_odds": -6.2,
    "min_log_slope": 0.35,  # a flatter curve would keep lowering bids, and get no wins to correct it
    "attenuation_coefficient": 0.39,  # pi / 8, as in the usual approximation of a logistic-normal integral
    "step_steepness": 6.0,  # the step at the current bid is 0.33 wide in log price
    # The global weights' prior variances, in the order of linear.py, and the fraction restored per outcome.
    "weight_variance": (0.09, 0.2, 5.0, 4.0, 0.1, 0.1, 0.3, 1.5, 0.3, 0.1),
    "weight_drift": 6e-6,
    # The initial priors of each group. Level variances are indexed by kind, in the order of groups.py; the other three
    # by (constant term, single term, pair). `term_drift` is the fraction of that variance added per outcome.
    "level_variance": (0.035, 0.07, 0.012, 0.2, 0.15, 0.07, 0.025, 0.12, 0.12, 0.35, 0.05, 0.055),
    "slope_variance": (0.05, 0.0017, 0.001),
    "floor_log_odds_variance": (0.3, 0.2, 0.02),
    "value_weight_variance": (0.01, 0.018, 0.002),
    "term_drift": 5e-6,
    # The information that regularises each learned prior, and the decay of accumulated information per step.
    "variance_prior_information": 0.7,
    "drift_prior_information": 0.7,
    "trust_prior_information": 10.0,
    "prior_decay": 1e-3,
    "max_trust": 1.5,
    "min_trust": 0.05,
    "trust_recovery_rate": 1e-4,
    # Prior variances of a curve's weights, by kind. Minimums to win resolve finer detail than wins and losses do.
    "curve_variance": (0.02, 0.11, 0.008, 0.022, 0.4, 0.17, 0.0, 0.035, 0.0, 0.007, 0.003, 0.0),
    "min_to_win_curve_variance": (0.034, 0.05, 0.033, 0.039, 0.38, 0.31, 0.0, 0.12, 0.0, 0.095, 0.05, 0.0),
    "curve_drift": 7.4e-6,
    # The information that a term needs for a curve (after scaling by that variance), a value cross, and a pair.
    "min_curve_information": 0.12,
    "min_cross_information": 1.3,
    "min_pair_information": 3.0,
    # Candidate pairs are screened on a fraction of about 2 * `screening_rate` of the outcomes.
    "screening_rate": 0.1,
    "candidate_variance": 0.1,
    "promotion_z": 3.5,
    "trial_information": 1_000.0,
    # The smoothing kernel over prices, and its radius in blocks of LANE_COUNT cells.
    "sharpness": 0.68,
    "log_odds_distance": 0.5,
    "neighbour_weight": 0.9,
    "kernel_blocks": 1.0,
    # Multipliers of the information that a win or loss, and a minimum to win, add to a curve.
    "result_information": 2.7,
    "min_to_win_information": 0.74,
    # Minimums to win are censored outside these multiples of the value.
    "lower_censoring_ratio": 0.02,
    "upper_censoring_ratio": 2.0,
    # A change is detected when a term's decayed error sum, squared, exceeds `change_threshold` times its variance.
    "change_threshold": 25.0,
    "error_decay": 0.984,
    "error_variance_offset": 0.25,
    "information_after_change": 3.0,
    "decay_after_change": 0.88,  # multiplies the variance reduction of the term's curve
    "revision_sensitivity": 200.0,  # the threshold doubles when the fraction of late wins is 1 / this
    "max_missing_wins": 14.0,  # expected wins since the last win, beyond which losses are attributed to price alone
    # Exploration.
    "effective_value_noise": 0.33,
    "exploration_half_count": 110.0,  # the outcome count at which a term's curve has half its exploration variance
    "probe_fraction": 0.006,
    "max_probe_increase": 0.25,
    "low_probability_probe_fraction": 0.05,  # the fraction of bids below `min_chance` still made, to detect a change
    # The fraction of bids made at the value, to measure unshaded wins. It is divided by the serve rate, up to the cap.
    "value_probe_fraction": 0.04,
    "max_value_probe_fraction": 0.2,
    # The maximum distance between a bid and the current bid, in log price.
    "initial_log_range": 0.02,
    "log_range_per_win": 0.003,
    "log_range_per_loss": 0.0003,
    # The initial effective value of each goal, relative to the value.
    "initial_wins_log_multiplier": 1.0,
    "initial_value_multiplier": 2.0,
    "initial_roas_multiplier": 1.5,
    # Path selection: the log-odds bonus of a category with no outcomes, and the outcomes that halve its variance.
    "path_ucb_coefficient": 3.0,
    "path_prior_count": 8.0,
    "markup_half_count": 100.0,  # the outcome count that halves the penalty on a path with a higher floor
    # The serve rate bound; serve_rate.py defines these.
    "top_bid_fraction": 0.022,
    "top_win_probability": 0.7,
    "confident_bid_weight": 5.1,
    "market_prior_wins": 3.0,
    "prior_wins_half_count": 10_000.0,
    "max_win_probability": 0.82,
    # The bound's weight is the larger of two linear ramps from 0 to 1 over these ranges.
    "bound_win_rates": (0.2, 0.35),
    "bound_log_discounts": (1.0, 1.5),
    "bound_bid_ratios": (0.17, 0.3),  # that weight is multiplied by a ramp on the mean of bid / value
    "bound_min_to_win_fraction": 0.25,  # the weight is also 1 once this fraction of outcomes has a minimum to win
}  # fmt: skip
