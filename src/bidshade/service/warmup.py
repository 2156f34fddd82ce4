"""Kernel compilation at startup, so that no request waits for the compiler."""

from bidshade.routing.paths import Offer, choose_path, supports_path_selection
from bidshade.routing.router import Router
from bidshade.service.bidding.bidder import CONTROL_POLICIES
from bidshade.service.learning.budget_calls import compile_kernels
from bidshade.service.learning.engine import LedgerEngine
from bidshade.service.learning.events import EVENT_DTYPE, EventTime
from bidshade.service.learning.pending_bids import PendingQueueKey
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.summary import LearnerSummary
from bidshade.shading.shader import Shader


def warm_up_kernels(settings: ServiceSettings) -> None:
    """Call every kernel that the service uses once, on temporary objects."""
    for policy in (*CONTROL_POLICIES, *(arm.policy for arm in settings.arms.values())):
        shader = Shader(policy, tick=settings.tick, memory_mb=settings.config.memory_mb)
        bid = shader.bid(settings.tick * 100)
        shader.observe_context(bid.context, settings.tick, True, settings.tick)
        Shader.from_state(shader.state())
        if shader.definition.predict_win_probability:
            shader.explain(bid)
            shader.explain(shader.bid(bid.value, "any", features={"category": "any", "number": 0.5}))
            shader.predict_win_probability(bid.context, settings.tick)
        if supports_path_selection(router := Router(["any"]), shader):
            choose_path(router, shader, {"any": Offer(bid.value)}, {}, {})
    settings.create_router(settings.config.routing.exchanges or ("any",))
    compile_kernels()
    engine = LedgerEngine(settings, LearnerSummary(), {})
    engine.apply_events([bytes(EVENT_DTYPE.itemsize)], EventTime(0.0, 0.0, 0.0))
    engine.bid_columns.set_state_flags(0, 0, engine.bid_columns.get_state_flags(0))
    engine.exchanges.get_timeout_seconds(PendingQueueKey(0.0, 1, 0), 0.0)
