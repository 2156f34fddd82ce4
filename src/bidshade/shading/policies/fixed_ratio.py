"""Bid `ratio` times the effective value, or the floor if that is higher. The policy has no learned state.

>>> from bidshade import Shader
>>> Shader("fixed-ratio:ratio=0.7").bid(2.40).price
1.68
"""

from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter
from bidshade.shading.policy import Auction, Model, Policy


@kernel
def choose_bid(model: Model, auction: Auction) -> int:
    # The relative epsilon keeps rounding error from truncating an exact tick to the one below.
    return max(auction.low, int(auction.effective_value * model.own.ratio * (1 + 1e-13)))


FIXED_RATIO = Policy(choose_bid, parameters={"ratio": Parameter(0.6, 0, 1)})
