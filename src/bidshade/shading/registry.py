"""The registry of shading policies, keyed by the name used in a policy specification."""

from bidshade.shading.policies.control import CONTROL
from bidshade.shading.policies.fixed_ratio import FIXED_RATIO
from bidshade.shading.policies.landscape.policy import LANDSCAPE
from bidshade.shading.policies.rivals.logistic import LOGISTIC
from bidshade.shading.policies.rivals.lognormal import LOGNORMAL
from bidshade.shading.policies.rivals.meow import MEOW
from bidshade.shading.policies.rivals.particle_ts import PARTICLE_TS
from bidshade.shading.policies.thesis.d_ts import D_TS
from bidshade.shading.policies.thesis.ed_ucb import ED_UCB
from bidshade.shading.policies.thesis.edsw_ucb import EDSW_UCB
from bidshade.shading.policies.thesis.epsilon_greedy import EPSILON_GREEDY
from bidshade.shading.policies.thesis.sw_ucb import SW_UCB
from bidshade.shading.policies.thesis.ts import TS
from bidshade.shading.policies.thesis.ucb import UCB
from bidshade.shading.policies.unshaded import UNSHADED

POLICIES = {
    "landscape": LANDSCAPE,
    "control": CONTROL,
    "unshaded": UNSHADED,
    "fixed-ratio": FIXED_RATIO,
    "epsilon-greedy": EPSILON_GREEDY,
    "ucb": UCB,
    "sw-ucb": SW_UCB,
    "ed-ucb": ED_UCB,
    "edsw-ucb": EDSW_UCB,
    "ts": TS,
    "d-ts": D_TS,
    "logistic": LOGISTIC,
    "lognormal": LOGNORMAL,
    "meow": MEOW,
    "particle-ts": PARTICLE_TS,
}
