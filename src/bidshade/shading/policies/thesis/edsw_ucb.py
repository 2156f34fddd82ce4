"""UCB on an exponential moving average of the rewards in the last `window` rounds (Tilli, 3.2.5).

The thesis recomputes the average over the window. Here the update is O(1): removing the oldest of an arm's n rewards
changes its mean by decay^(n-1) * (second oldest - oldest), so each round also stores its arm's next reward.

`decay` is as in `ed-ucb`. `c`, `step`, `top` and `reward` are as in `ucb`.

>>> from bidshade import Shader
>>> shader = Shader("edsw-ucb:step=0.25,top=3,c=0.01", seed=0)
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
    PLAY_COUNT_BLOCK,
    compute_reward,
    create_row_width_function,
    create_window_validator,
    find_played_arm,
    get_block,
    start_round,
    update_play_count,
)
from bidshade.shading.policies.thesis.ed_ucb import ED_UCB, add_reward
from bidshade.shading.policies.thesis.sw_ucb import choose_bid
from bidshade.shading.policy import Auction, Model, Outcome, Policy

_LATEST_SLOT_BLOCK, _WIN_COUNT_BLOCK, _WINDOW_BLOCK = 3, 4, 5
_ARM_OFFSET, _REWARD_OFFSET, _NEXT_REWARD_OFFSET, _ROUND_WIDTH = range(4)  # the layout of one round in the window


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm == NO_ARM:
        return
    row, reward = start_round(model, auction), compute_reward(model, auction, outcome)
    means, wins = get_block(model, row, MEAN_BLOCK), get_block(model, row, _WIN_COUNT_BLOCK)
    window = get_block(model, row, _WINDOW_BLOCK)
    slot = _ROUND_WIDTH * (int(row[0]) % int(model.own.window))
    if row[0] > model.own.window:
        old_arm, old_reward = int(window[slot + _ARM_OFFSET]), window[slot + _REWARD_OFFSET]
        wins[old_arm] -= old_reward != 0
        old_weight = model.own.decay ** update_play_count(model, row, old_arm, -1)
        delta = old_weight * (window[slot + _NEXT_REWARD_OFFSET] - old_reward)
        means[old_arm] = means[old_arm] + delta if wins[old_arm] else 0.0  # exactly 0, so that arms with no wins tie
    latest_slots = get_block(model, row, _LATEST_SLOT_BLOCK)
    if get_block(model, row, PLAY_COUNT_BLOCK)[arm]:
        window[int(latest_slots[arm]) + _NEXT_REWARD_OFFSET] = reward
    window[slot + _ARM_OFFSET], window[slot + _REWARD_OFFSET], latest_slots[arm] = arm, reward, slot
    wins[arm] += reward != 0
    add_reward(model, row, arm, reward)


EDSW_UCB = Policy(
    choose_bid,
    learn_outcome,
    {"window": Parameter(12_000, 1, 1e7, whole=True), **ED_UCB.parameters},
    row_width=create_row_width_function(_WINDOW_BLOCK, _ROUND_WIDTH),
    has_valid_rows=create_window_validator(_WINDOW_BLOCK, _ROUND_WIDTH, _LATEST_SLOT_BLOCK),
    structural_parameters=("window", "decay", *ED_UCB.structural_parameters),
)
