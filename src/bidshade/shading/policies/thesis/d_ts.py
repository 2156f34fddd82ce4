"""Dynamic Thompson sampling: an arm's alpha + beta is capped at `threshold` by decay (Tilli, 3.2.7).

Only the arm that was played decays. `target`, `step` and `top` are as in `ts`.

>>> from bidshade import Shader
>>> shader = Shader("d-ts:step=0.6,threshold=100", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price >= 0.70
True
"""

from dataclasses import replace

from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import NO_ARM, find_played_arm, get_block, start_round
from bidshade.shading.policies.thesis.ts import LOSS_COUNT_BLOCK, TS, WIN_COUNT_BLOCK
from bidshade.shading.policy import Auction, Model, Outcome


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm != NO_ARM:
        row, threshold = start_round(model, auction), model.own.threshold
        wins, losses = get_block(model, row, WIN_COUNT_BLOCK), get_block(model, row, LOSS_COUNT_BLOCK)
        is_at_threshold = wins[arm] + losses[arm] + 2.0 >= threshold - 1e-6
        wins[arm] += outcome.won
        losses[arm] += not outcome.won
        if is_at_threshold:
            decay = threshold / (threshold + 1.0)
            wins[arm], losses[arm] = _decay_count(wins[arm], decay), _decay_count(losses[arm], decay)


@kernel
def _decay_count(count: float, decay: float) -> float:
    return max((count + 1.0) * decay, 1e-9) - 1.0  # count + 1 is a Beta parameter, which must be > 0


D_TS = replace(TS, learn=learn_outcome, parameters={**TS.parameters, "threshold": Parameter(5_000, 2)})
