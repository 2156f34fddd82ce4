"""Play a random eligible arm with probability `epsilon`, otherwise the one with the best mean reward (Tilli, 3.2.1).

`step`, `top` and `reward` are as in `ucb`.

>>> from bidshade import Shader
>>> shader = Shader("epsilon-greedy:step=0.25,epsilon=0.05", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price
0.75
"""

from dataclasses import replace

from bidshade.core.jit import kernel
from bidshade.core.rng import draw_index, draw_uniform
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import (
    ARM_PARAMETERS,
    REWARD_PARAMETERS,
    arm_to_ticks,
    get_eligible_arms,
    get_placement_row,
    select_best_arm,
)
from bidshade.shading.policies.thesis.ucb import UCB
from bidshade.shading.policy import Auction, Model


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    first, end = get_eligible_arms(model, auction)
    if first < end and draw_uniform(model.rng) < model.own.epsilon:
        return arm_to_ticks(model, auction, first + draw_index(model.rng, end - first))
    return arm_to_ticks(model, auction, select_best_arm(model, auction, get_placement_row(model, auction), 0.0, 0.0))


EPSILON_GREEDY = replace(
    UCB, choose=choose_bid, parameters={"epsilon": Parameter(0.01, 0, 1), **ARM_PARAMETERS, **REWARD_PARAMETERS}
)
