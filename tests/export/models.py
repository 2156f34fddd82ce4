"""Models for the export tests, trained on the categories that the test vectors use."""

import random
import zlib

from bidshade import Budget, Limits, Shader
from bidshade.export.vectors import generate_requests


def to_bid_arguments(request):
    arguments = {name: field for name, field in request.items() if name not in ("seed", "goal_target")}
    if "goal_target" in request:
        arguments["goal"] += f"={request['goal_target']}"
    return arguments


def train_shader(policy="landscape", auction_count=6_000, **options):
    """Return a shader whose market price depends on the placement and the features."""
    shader, rng = Shader(policy, limits={"Sale": Limits(0.4, 2.0, 0.7)}, **options), random.Random(0)
    if shader.definition.supports_goals:
        shader.set_budget("ÉTÉ", Budget(goal="roas=1.5"))
    for request in generate_requests(shader, auction_count, seed=1):
        request.pop("timestamp", None)  # random times would disturb the budget
        bid = shader.bid(**to_bid_arguments(request))
        level = sum(zlib.crc32(str(text).encode()) % 100 for text in (bid.placement, bid.features.get("size")))
        market_price = (0.3 + level / 100) * rng.lognormvariate(0, 0.1)
        shader.observe(bid, (bid.price or 0) >= market_price, market_price if policy == "meow" else None)
    return shader
