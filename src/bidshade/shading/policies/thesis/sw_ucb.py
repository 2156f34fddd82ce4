"""UCB on the placement's last `window` rounds (Tilli, 3.2.3).

Arms with no play in the window have priority, so the policy never exploits while more than `window` arms are eligible.
`c`, `step`, `top` and `reward` are as in `ucb`.

>>> from bidshade import Shader
>>> shader = Shader("sw-ucb:step=0.25,top=3,c=0.01", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price
0.75
"""

from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import (
    MEAN_BLOCK,
    NO_ARM,
    FloatArray,
    compute_reward,
    compute_ucb_bid,
    create_row_width_function,
    create_window_validator,
    find_played_arm,
    get_block,
    get_placement_row,
    start_round,
    update_play_count,
)
from bidshade.shading.policies.thesis.ucb import UCB
from bidshade.shading.policy import Auction, Model, Outcome, Policy

_REWARD_SUM_BLOCK, _WINDOW_BLOCK = 3, 4
_ROUND_WIDTH = 2  # a round in the window holds its arm and its reward
# Rewards are summed as integer multiples of this, so that removing one from the sum leaves no rounding error.
_REWARD_RESOLUTION = 2.0**-32


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    row = get_placement_row(model, auction)
    return compute_ucb_bid(model, auction, row, min(row[0], model.own.window))


@kernel
def _update_arm_statistics(model: Model, row: FloatArray, arm: int, scaled_reward: float, change: int) -> None:
    reward_sums = get_block(model, row, _REWARD_SUM_BLOCK)
    reward_sums[arm] += change * scaled_reward
    play_count = update_play_count(model, row, arm, change)
    get_block(model, row, MEAN_BLOCK)[arm] = reward_sums[arm] * _REWARD_RESOLUTION / max(play_count, 1.0)


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm != NO_ARM:
        row = start_round(model, auction)
        slot = get_block(model, row, _WINDOW_BLOCK)[_ROUND_WIDTH * (int(row[0]) % int(model.own.window)) :]
        if row[0] > model.own.window:
            _update_arm_statistics(model, row, int(slot[0]), slot[1], -1)
        slot[0], slot[1] = arm, round(compute_reward(model, auction, outcome) / _REWARD_RESOLUTION)
        _update_arm_statistics(model, row, arm, slot[1], 1)


SW_UCB = Policy(
    choose_bid,
    learn_outcome,
    {"window": Parameter(500, 1, 1e7, whole=True), **UCB.parameters},
    row_width=create_row_width_function(_WINDOW_BLOCK, _ROUND_WIDTH),
    has_valid_rows=create_window_validator(_WINDOW_BLOCK, _ROUND_WIDTH),
    structural_parameters=("window", *UCB.structural_parameters),
)
