"""Every routing policy, by name."""

from bidshade.routing.policies.auto import AUTO
from bidshade.routing.policies.cc_ucb import CC_UCB
from bidshade.routing.policies.cs_etc import CS_ETC
from bidshade.routing.policies.cs_ts import CS_TS
from bidshade.routing.policies.cs_ucb import CS_UCB
from bidshade.routing.policies.knapsack import KNAPSACK
from bidshade.routing.policies.pe_cs import PE_CS

ROUTING_POLICIES = {
    "auto": AUTO,
    "cs-ucb": CS_UCB,
    "cc-ucb": CC_UCB,
    "cs-ts": CS_TS,
    "cs-etc": CS_ETC,
    "pe-cs": PE_CS,
    "knapsack": KNAPSACK,
}
