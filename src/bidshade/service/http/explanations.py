"""The reply of `POST /v1/explain`."""

from collections.abc import Mapping
from typing import Any

from bidshade.service.bidding.bidder import Opportunity, Quote
from bidshade.service.http.schemas import ExplainReply
from bidshade.service.storage.records import compute_cost_ticks
from bidshade.shading.bids import Bid
from bidshade.shading.shader import Shader


def explain_quote(
    opportunity: Opportunity, quote: Quote, shaders: Mapping[str, Shader], tick: float, candidate_id: Any
) -> ExplainReply:
    """Describe `quote`. A price that no policy arm chose is evaluated with the first arm that has a win curve."""
    price, context = quote.bid.price, quote.bid.context
    cost_ticks = compute_cost_ticks((price or 0.0) / tick, opportunity.quantity)
    is_declined = bool(quote.campaign_number) and cost_ticks > quote.allowance.max_bid
    price, binding_limit = None if is_declined else price, quote.get_binding_limit(is_declined)
    reply = ExplainReply(price, quote.policy, quote.arm, quote.would_bid, candidate_id, binding_limit)
    arms = [quote.learning_arm] if quote.learning_arm else shaders
    model_arm = next((arm for arm in arms if shaders[arm].definition.predict_win_probability), None)
    if model_arm and context.shaded:
        shader = shaders[model_arm]
        explanation = shader.explain(Bid(price, context))
        reply.model_arm, reply.model_version = model_arm, shader.outcome_count
        reply.chance, reply.expected_surplus = explanation.chance, explanation.expected_surplus
        reply.prices, reply.chances = explanation.prices.tolist(), explanation.chances.tolist()
        reply.contributions = {name: float(effect) for name, effect in explanation.contributions.items()}
    return reply
