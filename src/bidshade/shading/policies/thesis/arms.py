"""Price arms, rewards and the row layout shared by the thesis bandits.

Each placement has one row: its round count, then one block per statistic with one number per arm, then the sliding
window if the policy has one.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.jit import kernel, slicing_kernel
from bidshade.core.prices import Tick, create_price_error, is_valid_price, price_to_ticks
from bidshade.core.rng import draw_index
from bidshade.core.spec import Parameter
from bidshade.shading.policy import Auction, Model, Outcome
from bidshade.shading.table import claim, find

FloatArray = NDArray[np.float64]

ARM_PARAMETERS = {"step": Parameter(0.05, 1e-9), "top": Parameter(100, 1e-9)}
REWARD_PARAMETERS = {"reward": Parameter(0, choices=("thesis", "surplus"))}
NO_ARM = -1
# The first blocks of every bandit that stores a mean reward. The third holds 1 / sqrt(play count), or 0 if unplayed.
MEAN_BLOCK, PLAY_COUNT_BLOCK, _RADIUS_BLOCK = range(3)
_MAX_ARMS = 1_000_000


@kernel
def _get_arm_spacing(step: float, top: float, tick: Tick) -> tuple[int, int]:
    """Return the spacing between arms in ticks, and the arm count. Arm i bids (i + 1) * spacing."""
    ticks = max(1, int(price_to_ticks(tick, step) + 0.5))
    return ticks, max(1, int(price_to_ticks(tick, top) / ticks + 1e-9))


def create_row_width_function(block_count: int, round_width: int = 0) -> Callable[[Mapping[str, float], Tick], int]:
    """Return a `Policy.row_width` for `block_count` numbers per arm and `round_width` per round of the window."""

    def get_row_width(parameters: Mapping[str, float], tick: Tick) -> int:
        for name in ARM_PARAMETERS:
            if not is_valid_price(tick, parameters[name]):
                raise create_price_error(name, parameters[name], tick)
        _, arm_count = _get_arm_spacing(parameters["step"], parameters["top"], tick)
        if arm_count > _MAX_ARMS:
            raise InputError(f"top / step must give at most {_MAX_ARMS} arms, got {arm_count}")
        return 1 + block_count * arm_count + round_width * int(parameters.get("window", 0))

    return get_row_width


def create_window_validator(
    block_count: int, round_width: int, slot_block: int | None = None
) -> Callable[[FloatArray, Mapping[str, float], Tick], bool]:
    """Return a `Policy.has_valid_rows` that checks the indexes stored in each row.

    Each round in the window starts with an arm index. The block `slot_block` holds offsets into the window.
    """

    def has_valid_rows(rows: FloatArray, parameters: Mapping[str, float], tick: Tick) -> bool:
        _, arm_count = _get_arm_spacing(parameters["step"], parameters["top"], tick)
        window = rows[:, 1 + block_count * arm_count :]
        index_limits = [(window[:, ::round_width], arm_count - 1)]
        if slot_block is not None:
            index_limits.append((rows[:, 1 + slot_block * arm_count :][:, :arm_count], window.shape[1] - round_width))
        return all(0 <= indexes.min() <= indexes.max() <= max_index for indexes, max_index in index_limits)

    return has_valid_rows


@kernel
def _get_model_spacing(model: Model) -> tuple[int, int]:
    return _get_arm_spacing(model.own.step, model.own.top, model.tick)


@slicing_kernel
def get_block(model: Model, row: FloatArray, index: int) -> FloatArray:
    """Return a view of `row` from the start of block `index`. The window starts where the last block ends."""
    return row[1 + index * _get_model_spacing(model)[1] :]


@kernel
def get_eligible_arms(model: Model, auction: Auction) -> tuple[int, int]:
    """Return the half-open range of arms whose price is between the floor and the value."""
    step, arm_count = _get_model_spacing(model)
    return (auction.low - 1) // step, min(auction.high // step, arm_count)


@kernel
def arm_to_ticks(model: Model, auction: Auction, arm: int) -> int:
    return auction.low if arm == NO_ARM else (arm + 1) * _get_model_spacing(model)[0]


@kernel
def find_played_arm(model: Model, auction: Auction, outcome: Outcome) -> int:
    """Return the eligible arm nearest to the bid price, or NO_ARM. A bid from a log may lie between arms."""
    first, end = get_eligible_arms(model, auction)
    nearest_arm = int(outcome.price_ticks / arm_to_ticks(model, auction, 0) + 0.5) - 1
    return min(max(nearest_arm, first), end - 1) if first < end else NO_ARM


@kernel
def compute_reward(model: Model, auction: Auction, outcome: Outcome) -> float:
    top = price_to_ticks(model.tick, model.own.top)
    return ((auction.value if model.own.reward else top) - outcome.price_ticks) / top if outcome.won else 0.0


@slicing_kernel
def get_placement_row(model: Model, auction: Auction) -> FloatArray:
    return model.rows[find(model, auction.placement)]


@slicing_kernel
def start_round(model: Model, auction: Auction) -> FloatArray:
    """Return the placement's row, allocating it if necessary, after incrementing its round count."""
    row = model.rows[claim(model, auction.placement)]
    row[0] += 1
    return row


@kernel
def select_best_arm(model: Model, auction: Auction, row: FloatArray, weight: float, unplayed_score: float) -> int:
    """Return the eligible arm with the highest mean + weight / sqrt(play count), breaking ties at random.

    An arm that has not been played scores `unplayed_score`.
    """
    first, end = get_eligible_arms(model, auction)
    if first >= end:
        return NO_ARM
    means, radii = get_block(model, row, MEAN_BLOCK)[first:end], get_block(model, row, _RADIUS_BLOCK)[first:end]
    # Non-negative floats have the same order as their bit patterns, and an integer maximum vectorises.
    best_bits = tie_count = 0
    for arm in range(len(means)):
        best_bits = max(best_bits, _compute_score_bits(means[arm], radii[arm], weight, unplayed_score))
    for arm in range(len(means)):
        tie_count += _compute_score_bits(means[arm], radii[arm], weight, unplayed_score) == best_bits
    arm, skip_count = 0, draw_index(model.rng, tie_count) if tie_count > 1 else 0
    while True:
        skip_count -= _compute_score_bits(means[arm], radii[arm], weight, unplayed_score) == best_bits
        if skip_count < 0:
            return first + arm
        arm += 1


@kernel
def _compute_score_bits(mean: float, radius: float, weight: float, unplayed_score: float) -> Any:
    score = max(mean + weight * radius, 0.0) if radius else unplayed_score
    return np.float64(score).view(np.int64)


@kernel
def compute_ucb_bid(model: Model, auction: Auction, row: FloatArray, round_count: float) -> int:
    """Return the price in ticks of the arm with the highest upper confidence bound after `round_count` rounds."""
    weight = math.sqrt(model.own.c * math.log(max(round_count, 1.0)))
    return arm_to_ticks(model, auction, select_best_arm(model, auction, row, weight, math.inf))


@kernel
def update_play_count(model: Model, row: FloatArray, arm: int, change: int) -> float:
    """Add `change` to the arm's play count, update its confidence radius, and return the new count."""
    play_counts = get_block(model, row, PLAY_COUNT_BLOCK)
    play_counts[arm] += change
    get_block(model, row, _RADIUS_BLOCK)[arm] = 1.0 / math.sqrt(play_counts[arm]) if play_counts[arm] else 0.0
    return play_counts[arm]
