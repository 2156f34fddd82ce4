"""Parsing and encoding of a campaign's goal."""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from bidshade.core.errors import InputError
from bidshade.core.jit import kernel
from bidshade.core.spec import Parameter

SURPLUS, KEEP_WINS, KEEP_VALUE, ROAS, VALUE = range(5)
GOAL_KINDS = {"surplus": SURPLUS, "keep_wins": KEEP_WINS, "keep_value": KEEP_VALUE, "roas": ROAS, "value": VALUE}
GOAL_TARGETS = {"keep_wins": Parameter(0, 0, 1), "keep_value": Parameter(0, 0, 1), "roas": Parameter(0, 0, 1_000)}
_KIND_BITS = 3


class Goal(NamedTuple):
    """A goal as kernels receive it. `target` is the R of "roas=R" or the K of "keep_*=K".

    The low _KIND_BITS of `code` hold the kind, and the other bits a hash of the campaign's name, which is the key of
    its goal controller. A `code` of 0 selects the policy's objective.
    """

    code: int = 0
    target: float = 0.0


@kernel
def get_goal_kind(code: int) -> int:
    return code & ((1 << _KIND_BITS) - 1)


@kernel
def make_goal_code(campaign_key: int, kind: int) -> int:
    return campaign_key << _KIND_BITS | kind


def hash_campaign_name(normalized_name: str) -> int:
    """Return the campaign's 56-bit key. Saved models depend on it."""
    return int.from_bytes(hashlib.blake2s(normalized_name.encode(), digest_size=7).digest()) | 1


@lru_cache(maxsize=65_536)
def parse_goal(text: str, campaign: str = "") -> Goal:
    """Parse a goal such as "surplus", "value", "roas=1.5", "keep_value=0.9" or "keep_wins=0.9"."""
    name, _, target_text = (token.strip() for token in str(text).lower().partition("="))
    if name not in GOAL_KINDS or bool(target_text) != (name in GOAL_TARGETS):
        raise InputError(f"goal must be surplus, value, roas=R, keep_value=K or keep_wins=K, got {text!r}")
    try:
        target = GOAL_TARGETS[name].parse_value(target_text) if target_text else 0.0
    except InputError as error:
        raise InputError(f"the goal's {name} {error}, got {target_text!r}") from None
    if target_text and not target:
        raise InputError(f"the goal's {name} must be above 0, got {target_text!r}")
    return Goal(make_goal_code(hash_campaign_name(campaign), GOAL_KINDS[name]), target)
