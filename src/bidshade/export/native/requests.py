"""Validation and decoding of a bidshade_request. This is the native counterpart of the checks in `BaseShader.bid`."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.controller import MAX_PACING_MULTIPLIER
from bidshade.budgeting.goals import GOAL_KINDS, GOAL_TARGETS, make_goal_code
from bidshade.core.categories import FNV_OFFSET_BASIS, hash_bytes
from bidshade.core.jit import kernel, slicing_kernel
from bidshade.core.memory import view_memory
from bidshade.core.prices import Tick, is_valid_price
from bidshade.core.timestamps import MAX_TIMESTAMP_SECONDS
from bidshade.export.native.campaign_key import INVALID_KEY, compute_campaign_key
from bidshade.export.native.records import FEATURE, MAX_CAMPAIGN_BYTES, MAX_STRING_BYTES, REQUEST
from bidshade.export.snapshot_format import SNAPSHOT_CAMPAIGN
from bidshade.export.status import Status
from bidshade.shading.inputs import AUCTION_TYPES
from bidshade.shading.limits import KernelLimits
from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.runtime.decoding import add_text_feature

# By `bidshade_goal`, which is 1 + the goal's kind: the highest target, or 0 for a goal without one.
_MAX_GOAL_TARGETS = (0.0, *(float(GOAL_TARGETS[name].high) if name in GOAL_TARGETS else 0.0 for name in GOAL_KINDS))
_REQUEST_WORD_COUNT = REQUEST.itemsize // 8


class AuctionBuffers(NamedTuple):
    """The fields of Model that `runtime.decoding` uses, so that decoding is compiled once for all policies."""

    tick: Tick
    feature_keys: NDArray[np.uint64]
    packed_numbers: NDArray[np.uint64]


def init_request(address: int) -> int:
    if address:
        words, request = view_memory(address, (_REQUEST_WORD_COUNT,), np.int64), view_memory(address, (1,), REQUEST)[0]
        for index in range(len(words)):
            words[index] = 0
        request.value = request.current_bid = request.timestamp = request.win_rate = math.nan
        request.min_bid = request.max_bid = request.max_shade = math.nan
        request.pace = 1.0
    return 0


@slicing_kernel
def view_string(address: int, length: int) -> Any:
    return view_memory(address, (length,), np.uint8)


@kernel
def _is_valid_array(address: int, length: int, max_length: int) -> bool:
    return length == 0 or (address != 0 and 0 < length <= max_length)


@kernel
def validate_request(request: Any, tick: Tick, supports_win_rate: bool, supports_goals: bool) -> Status:
    """Check every field but the features' strings. A comparison with NaN, which means absent, is false."""
    if not is_valid_price(tick, request.value):
        return Status.INVALID_VALUE
    if not is_valid_price(tick, request.floor):
        return Status.INVALID_FLOOR
    if not (math.isnan(request.current_bid) or is_valid_price(tick, request.current_bid)):
        return Status.INVALID_CURRENT_BID
    if request.timestamp < 0 or request.timestamp > MAX_TIMESTAMP_SECONDS:
        return Status.INVALID_TIMESTAMP
    if not 0 <= request.pace <= MAX_PACING_MULTIPLIER:
        return Status.INVALID_PACE
    for limit in (request.min_bid, request.max_bid, request.max_shade):
        if limit < 0 or limit == math.inf or request.min_bid > request.max_bid or request.max_shade > 1:
            return Status.INVALID_LIMITS
    if not (math.isnan(request.win_rate) or (supports_win_rate and 0 < request.win_rate <= 1)):
        return Status.INVALID_WIN_RATE
    if not 0 <= request.goal < len(_MAX_GOAL_TARGETS):
        return Status.INVALID_GOAL
    max_target = _MAX_GOAL_TARGETS[request.goal]
    if max_target and not (supports_goals and 0 < request.goal_target <= max_target):
        return Status.INVALID_GOAL
    if not 0 <= request.auction < len(AUCTION_TYPES):
        return Status.INVALID_AUCTION
    if not _is_valid_array(request.placement, request.placement_length, MAX_STRING_BYTES):
        return Status.INVALID_PLACEMENT
    if not _is_valid_array(request.campaign, request.campaign_length, MAX_CAMPAIGN_BYTES):
        return Status.INVALID_CAMPAIGN
    return (
        Status.OK if _is_valid_array(request.features, request.feature_count, MAX_FEATURES) else Status.INVALID_FEATURES
    )


@kernel
def decode_features(request: Any, buffers: AuctionBuffers, name_keys: Any) -> int:
    """Write the features that have a value to `buffers`. Return their count, or -1 if a feature is invalid."""
    features, count = view_memory(request.features, (request.feature_count,), FEATURE), 0
    for index in range(len(features)):
        feature = features[index]
        is_valid = _is_valid_array(feature.name, feature.name_length, MAX_STRING_BYTES)
        if not (is_valid and _is_valid_array(feature.value, feature.value_length, MAX_STRING_BYTES)):
            return -1
        if feature.value_length:
            name, value = (
                view_string(feature.name, feature.name_length),
                view_string(feature.value, feature.value_length),
            )
            name_keys[count] = hash_bytes(name, 0, len(name), FNV_OFFSET_BASIS)
            for earlier in range(count):
                if name_keys[earlier] == name_keys[count]:
                    return -1
            add_text_feature(buffers, count, name_keys[count], value, 0, len(value))  # type: ignore[arg-type]
            count += 1
    return count


@kernel
def resolve_campaign(request: Any, workspace: Any, campaign_count: int) -> tuple[bool, int, float, KernelLimits]:
    """Return whether the campaign's name is valid, then the goal's code and target and the limits.

    The request's own goal and limits override those that the snapshot has for its campaign.
    """
    goal, target, key = 0, 0.0, 0
    min_bid, max_bid, max_shade = request.min_bid, request.max_bid, request.max_shade
    if request.goal or (campaign_count and request.campaign_length):
        name = view_string(request.campaign, request.campaign_length)
        key = compute_campaign_key(name, workspace.campaign_name, workspace.hash_words)
    if request.campaign_length:
        campaigns = view_memory(workspace.campaigns_address, (campaign_count,), SNAPSHOT_CAMPAIGN)
        low, high = 0, campaign_count
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if campaigns[middle].key < key else (low, middle)
        if low < campaign_count and campaigns[low].key == key:
            campaign = campaigns[low]
            goal, target = campaign.goal, campaign.goal_target
            min_bid = campaign.min_bid if math.isnan(min_bid) else min_bid
            max_bid = campaign.max_bid if math.isnan(max_bid) else max_bid
            max_shade = campaign.max_shade if math.isnan(max_shade) else max_shade
    if request.goal:
        goal = make_goal_code(key, request.goal - 1)
        target = request.goal_target if _MAX_GOAL_TARGETS[request.goal] else 0.0
    return key != INVALID_KEY, goal, target, KernelLimits(min_bid, max_bid, max_shade)
