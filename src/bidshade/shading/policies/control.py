"""The control policy: submit `current_bid` unchanged, or the value if there is no current bid.

A fraction `explore` of bids is multiplied by a log-uniform factor in [`lowest`, `highest`], and clamped to the floor
and the value. Such a bid never has a negative surplus, so exploration costs at most that fraction of the surplus.

>>> from bidshade import Shader
>>> Shader("control").bid(2.40, current_bid=1.6789).price
1.6789
"""

from bidshade.core.jit import kernel
from bidshade.core.rng import draw_uniform
from bidshade.core.spec import Parameter
from bidshade.shading.policy import PASS_THROUGH, Auction, Model, Policy


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    state = model.own
    if not (state.explore and auction.low <= auction.high and draw_uniform(model.rng) < state.explore):
        return PASS_THROUGH
    factor = state.lowest * (state.highest / state.lowest) ** draw_uniform(model.rng)
    control_bid = (auction.current_bid or auction.value) * min(auction.effective_value / auction.value, 1.0)
    return max(int(control_bid * factor), auction.low)


CONTROL = Policy(
    choose_bid,
    parameters={"explore": Parameter(0, 0, 1), "lowest": Parameter(0.2, 0.01, 1), "highest": Parameter(1.6, 1, 100)},
    is_control=True,
)
