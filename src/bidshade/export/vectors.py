"""Test vectors: requests with the results that every binding must reproduce. docs/formats.md specifies the file."""

import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bidshade.budgeting.goals import GOAL_KINDS, GOAL_TARGETS
from bidshade.core.files import write_atomically
from bidshade.export.scorer import Scorer
from bidshade.shading.base import BaseShader
from bidshade.shading.inputs import AUCTION_TYPES
from bidshade.shading.runtime.runner import get_runner

VECTORS_FILE_NAME = "test-vectors.jsonl"
# Forms that a binding could encode wrongly: non-ASCII text, escapes, and the spellings that the kernel normalizes.
_CATEGORIES = (
    "top",
    "adx1",
    "Zürich",
    "東京",
    "🙂",
    'a "b"\\c',
    "7",
    "7.0",
    "True",
    "1e-05",
    "",
    7,
    0.25,
    1e-7,
    -3.5,
    1e21,
)
_FEATURE_NAMES = ("exchange", "domain", "size", "country", "device_type", "viewability", "größe")


def generate_requests(scorer: BaseShader, count: int, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Yield random valid requests that use every field which the scorer's policy supports."""
    rng, policy, campaigns = random.Random(seed), scorer.definition, get_runner(scorer).campaigns
    campaign_names = [*campaigns.by_name, *campaigns.limits, " Straße "]
    goals = [goal for goal in GOAL_KINDS if policy.supports_goals or goal not in GOAL_TARGETS]
    for _ in range(count):
        value = scorer.tick * rng.lognormvariate(5.5, 0.6)
        optional_fields = {
            "floor": value * rng.uniform(0, 1.05),
            "current_bid": value * rng.uniform(0.3, 1),
            "timestamp": rng.uniform(1.7e9, 1.8e9),
            "pace": rng.uniform(0.3, 1.5),
            "min_bid": value * rng.uniform(0, 0.5),
            "max_bid": value * rng.uniform(0.5, 1.1),
            "max_shade": rng.random(),
            "campaign": rng.choice(campaign_names),
            "auction": rng.choice(AUCTION_TYPES),
            "goal": rng.choice(goals),
            **({"win_rate": rng.uniform(0.05, 0.95)} if policy.supports_win_rate else {}),
        }
        request = {name: field for name, field in optional_fields.items() if rng.random() < 0.25}
        if request.get("goal") in GOAL_TARGETS:
            request["goal_target"] = 1.5 if request["goal"] == "roas" else 0.9
        features = {name: rng.choice((*_CATEGORIES, rng.random())) for name in _FEATURE_NAMES if rng.random() < 0.7}
        placement = str(rng.choice(_CATEGORIES))
        yield {"value": value, "placement": placement, "features": features, "seed": rng.getrandbits(52) + 1, **request}


def score_request(scorer: Scorer, request: dict[str, Any]) -> dict[str, Any]:
    """Return the vector for a request. This replaces the scorer's random state."""
    arguments = dict(request)
    get_runner(scorer).arrays.rng[0] = arguments.pop("seed")
    if "goal_target" in arguments:
        arguments["goal"] += f"={arguments.pop('goal_target')!r}"
    bid = scorer.bid(**arguments)
    vector = request | {"price": bid.price, "binding_limit": bid.binding_limit}
    if bid.price and scorer.definition.predict_win_probability:
        vector["win_probability"] = scorer.get_win_probability(bid, bid.price)
    return vector


def write_vectors(scorer: Scorer, requests: Iterable[dict[str, Any]], path: Path) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        for request in requests:
            print(json.dumps(score_request(scorer, request), ensure_ascii=False), file=file)
