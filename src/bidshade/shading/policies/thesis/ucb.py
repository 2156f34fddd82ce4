"""UCB: play the arm with the highest mean reward + sqrt(c ln n / play count) (Tilli's 2019 thesis, section 3.2.2).

Each placement has an independent bandit, whose round count is n. Unplayed arms are played first, in random order.

- `c`: the exploration coefficient.
- `step`, `top`: the arms are the multiples of `step` up to `top`. Those from the floor to the value are eligible.
- `reward`: a win at price b has the reward (top - b) / top for `thesis`, and (value - b) / top for `surplus`.
  A loss has the reward 0.

>>> from bidshade import Shader
>>> shader = Shader("ucb:step=0.25,top=3,c=0.01", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price
0.75
"""

from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import (
    ARM_PARAMETERS,
    MEAN_BLOCK,
    NO_ARM,
    REWARD_PARAMETERS,
    compute_reward,
    compute_ucb_bid,
    create_row_width_function,
    find_played_arm,
    get_block,
    get_placement_row,
    start_round,
    update_play_count,
)
from bidshade.shading.policy import Auction, Model, Outcome, Policy


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    row = get_placement_row(model, auction)
    return compute_ucb_bid(model, auction, row, row[0])  # row[0] is the round count


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm != NO_ARM:
        row = start_round(model, auction)
        means = get_block(model, row, MEAN_BLOCK)
        means[arm] += (compute_reward(model, auction, outcome) - means[arm]) / update_play_count(model, row, arm, 1)


UCB = Policy(
    choose_bid,
    learn_outcome,
    {"c": Parameter(0.2), **ARM_PARAMETERS, **REWARD_PARAMETERS},
    row_width=create_row_width_function(3),  # per arm: mean reward, play count, confidence radius
    structural_parameters=(*ARM_PARAMETERS, *REWARD_PARAMETERS),
)
