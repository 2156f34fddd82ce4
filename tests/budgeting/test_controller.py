"""The pacing controller, in a noise-free market where spend is a power of the multiplier."""

import numpy as np
import pytest

from bidshade.budgeting.controller import CONTROLLER, PacingInput, get_multiplier, update_controller

LIMIT, STEP_COUNT = 1e6, 2_000


def run_controller(elasticity, full_spend, assumed_jump=0.0, pause=(0, 0)):
    """Return the multiplier at each step, and the total spend as a fraction of LIMIT.

    `full_spend` is the spend at multiplier 1, and `assumed_jump` the assumed spend that appears halfway, both as
    fractions of LIMIT. `pause` is a range of steps without auctions.
    """
    controller = np.zeros(1, CONTROLLER).view(np.recarray)[0]
    controller.max_multiplier, spent, multipliers = 64.0, 0.0, []
    for step in (step for step in range(STEP_COUNT) if not pause[0] <= step < pause[1]):
        assumed = assumed_jump * LIMIT * (step >= STEP_COUNT / 2)
        state = PacingInput(LIMIT, LIMIT * step / STEP_COUNT, spent + assumed, 0.0, assumed, spent / 100, 100.0)
        update_controller(controller, state, 0, float(step), 0.0)
        multipliers.append(get_multiplier(controller, state))
        spent += full_spend * LIMIT / STEP_COUNT * multipliers[-1] ** elasticity
    return np.array(multipliers), (spent + assumed) / LIMIT


@pytest.mark.parametrize("full_spend", [0.5, 3, 30])
@pytest.mark.parametrize("elasticity", [1, 2, 5])
def test_multiplier_converges_to_planned_spend(elasticity, full_spend):
    multipliers, spent = run_controller(elasticity, full_spend)
    assert multipliers[STEP_COUNT // 2 :] == pytest.approx(full_spend ** (-1 / elasticity), rel=0.05)
    assert spent == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("event", [{"assumed_jump": 0.04}, {"pause": (900, 1_100)}], ids=str)
def test_multiplier_stays_stable_after_spend_jump_or_pause(event):
    multipliers, spent = run_controller(3, 8, **event)
    assert multipliers[800:] == pytest.approx(0.5, rel=0.17)
    assert spent == pytest.approx(1, abs=0.002)
