"""Bid the value, rounded down to a tick, ignoring `current_bid`.

>>> from bidshade import Shader
>>> Shader("unshaded").bid(2.409).price
2.4
"""

from bidshade.shading.policy import Policy, choose_max_bid

UNSHADED = Policy(choose_max_bid)
