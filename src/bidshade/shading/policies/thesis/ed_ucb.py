"""UCB on an exponential moving average, in which the previous mean has the weight `decay` (Tilli, 3.2.4).

An arm's mean is initialised to its first reward. `c`, `step`, `top` and `reward` are as in `ucb`.

>>> from bidshade import Shader
>>> shader = Shader("ed-ucb:step=0.25,top=3,c=0.01", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price
0.75
"""

from dataclasses import replace

from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import (
    MEAN_BLOCK,
    NO_ARM,
    FloatArray,
    compute_reward,
    find_played_arm,
    get_block,
    start_round,
    update_play_count,
)
from bidshade.shading.policies.thesis.ucb import UCB
from bidshade.shading.policy import Auction, Model, Outcome


@kernel
def add_reward(model: Model, row: FloatArray, arm: int, reward: float) -> None:
    decay = model.own.decay if update_play_count(model, row, arm, 1) > 1 else 0.0
    means = get_block(model, row, MEAN_BLOCK)
    means[arm] = decay * means[arm] + (1.0 - decay) * reward


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm != NO_ARM:
        add_reward(model, start_round(model, auction), arm, compute_reward(model, auction, outcome))


ED_UCB = replace(UCB, learn=learn_outcome, parameters={"decay": Parameter(0.99, 0, 1), **UCB.parameters})
