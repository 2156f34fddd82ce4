"""Thompson sampling: play the arm whose win rate, drawn from its Beta posterior, is nearest `target` (Tilli, 3.2.6).

A per-bid `win_rate` overrides `target`. The rule ignores price, so it does not prefer the cheapest of the arms that
reach the target. `step` and `top` are as in `ucb`.

>>> from bidshade import Shader
>>> shader = Shader("ts:step=0.6,target=0.9", seed=0)
>>> for _ in range(2_000):
...     bid = shader.bid(2.40)
...     shader.observe(bid, won=bid.price >= 0.70)
>>> shader.bid(2.40).price >= 0.70
True
"""

import math

from bidshade.core.jit import kernel
from bidshade.core.rng import draw_beta
from bidshade.core.spec import Parameter
from bidshade.shading.policies.thesis.arms import (
    ARM_PARAMETERS,
    NO_ARM,
    arm_to_ticks,
    create_row_width_function,
    find_played_arm,
    get_block,
    get_eligible_arms,
    get_placement_row,
    start_round,
)
from bidshade.shading.policy import Auction, Model, Outcome, Policy

# The blocks hold alpha - 1 and beta - 1, so that a zero-initialised row is the uniform prior.
WIN_COUNT_BLOCK, LOSS_COUNT_BLOCK = 0, 1


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    target = model.own.target if math.isnan(auction.win_rate) else auction.win_rate
    row = get_placement_row(model, auction)
    wins, losses = get_block(model, row, WIN_COUNT_BLOCK), get_block(model, row, LOSS_COUNT_BLOCK)
    first, end = get_eligible_arms(model, auction)
    best_arm, min_distance = NO_ARM, math.inf
    for arm in range(first, end):
        distance = abs(draw_beta(model.rng, 1.0 + wins[arm], 1.0 + losses[arm]) - target)
        if distance < min_distance:
            best_arm, min_distance = arm, distance
    return arm_to_ticks(model, auction, best_arm)


@kernel
def learn_outcome(model: Model, auction: Auction, outcome: Outcome) -> None:
    arm = find_played_arm(model, auction, outcome)
    if arm != NO_ARM:
        get_block(model, start_round(model, auction), WIN_COUNT_BLOCK if outcome.won else LOSS_COUNT_BLOCK)[arm] += 1


TS = Policy(
    choose_bid,
    learn_outcome,
    {"target": Parameter(0.9, 0, 1), **ARM_PARAMETERS},
    row_width=create_row_width_function(2),
    has_valid_rows=lambda rows, parameters, tick: rows.min() > -1,  # Beta parameters are above 0
    structural_parameters=(*ARM_PARAMETERS,),
    supports_win_rate=True,
)
