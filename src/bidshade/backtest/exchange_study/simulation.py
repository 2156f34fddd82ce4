"""Simulate one run of a routing policy on exchanges with known click-through rates and prices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.jit import compile_nogil
from bidshade.core.rng import RandomState, create_random_state, draw_uniform
from bidshade.routing.arm_statistics import (
    BID_FLAG,
    CLICK_FLAG,
    IMPRESSION_COUNT,
    IMPRESSION_FLAG,
    PRICE_FLAG,
    TOTALS_OFFSET,
    ArmIndexArray,
    FloatArray,
)
from bidshade.routing.engine import AvailabilityMask, create_routing_model, record_outcome, select_exchanges
from bidshade.routing.policies.policy import ChooseArmsKernel, UpdatePolicyKernel


@dataclass(frozen=True)
class RoutingJob:
    """A self-contained run, which gives the same result in any thread or process. `checkpoints` are round counts."""

    ctr: tuple[float, ...]
    cpm: tuple[float, ...]
    policy: str
    alpha: float
    checkpoints: tuple[int, ...]
    seed: int

    def create_click_rng(self) -> RandomState:
        """Create a random stream for clicks, independent of the policy's stream for the same `seed`."""
        return create_random_state(self.seed + 2**64)


def simulate_routing(job: RoutingJob) -> FloatArray:
    """Return the cumulative impressions bought by each checkpoint (rows) on each exchange (columns)."""
    policy, *arrays = create_routing_model(job.policy, len(job.ctr), job.alpha, job.seed, None)
    impression_counts = np.zeros((len(job.checkpoints), len(job.ctr)))
    _compile_routing_loop(policy.choose_arms, policy.update_policy)(
        *arrays,
        np.ones(len(job.ctr), np.bool_),
        np.zeros(len(job.ctr), np.int64),
        np.array([job.ctr, job.cpm], np.float64),
        job.create_click_rng(),
        np.array(job.checkpoints, np.int64),
        impression_counts,
    )
    return impression_counts


@cache
def _compile_routing_loop(choose: ChooseArmsKernel, learn: UpdatePolicyKernel) -> Callable[..., Any]:
    """Compile the simulation loop for one policy's kernels. In the loop, `market` has two rows: CTRs and CPMs."""

    def simulate_rounds(
        arms: FloatArray, settings: FloatArray, state: FloatArray, rng: RandomState, available: AvailabilityMask,
        order: ArmIndexArray, market: FloatArray, click_rng: RandomState, checkpoints: NDArray[np.int64],
        impression_counts: FloatArray,
    ) -> None:  # fmt: skip
        round_count = step = cascade_length = 0
        for checkpoint_index in range(len(checkpoints)):
            # A round is one impression, so a cascade may span a checkpoint.
            while round_count < checkpoints[checkpoint_index]:
                if step == cascade_length:
                    step, cascade_length = 0, select_exchanges(choose, arms, settings, state, rng, available, order)
                    if cascade_length == 0:
                        break
                arm = order[step]
                clicked = draw_uniform(click_rng) < market[0, arm]
                flags = BID_FLAG | IMPRESSION_FLAG | PRICE_FLAG | CLICK_FLAG * clicked
                record_outcome(learn, arms, settings, state, arm, flags, market[1, arm])
                step = cascade_length if clicked else step + 1
                round_count += 1
            for arm in range(len(arms)):
                impression_counts[checkpoint_index, arm] = arms[arm, TOTALS_OFFSET + IMPRESSION_COUNT]

    return compile_nogil(simulate_rounds)
