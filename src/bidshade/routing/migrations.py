"""Conversion of a router's saved state from formats 1 and 2 to the current format."""

import numpy as np

from bidshade.core.saved import State
from bidshade.core.spec import parse_policy_name
from bidshade.routing.arm_statistics import POLICY_STATE_OFFSET
from bidshade.routing.click_quality import QUALITY_COLUMN_COUNT
from bidshade.routing.policies.auto import AUTO

# The array names of formats 1 and 2, and their current names.
_ARRAY_NAMES = {"evidence": "arm_statistics", "values": "quality_statistics", "memory": "policy_state"}


def migrate_router_state(state: State) -> State:
    """Return `state` in the current format. Formats 1 and 2 are recognized by their `evidence` array."""
    if "evidence" not in state.arrays:
        return state
    arrays = {_ARRAY_NAMES.get(name, name): array for name, array in state.arrays.items()}
    # Format 1 has no quality statistics and no state for `auto`. Both start at zero, as in a new router.
    arrays.setdefault("quality_statistics", np.zeros((len(state.settings["exchanges"]), QUALITY_COLUMN_COUNT)))
    if parse_policy_name(state.settings["policy"]) == "auto" and arrays["policy_state"].shape == (POLICY_STATE_OFFSET,):
        arrays["policy_state"] = np.pad(arrays["policy_state"], (0, AUTO.state_size))
    return State(state.settings, arrays)
