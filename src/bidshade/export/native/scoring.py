"""The function behind bidshade_bid, bidshade_bid_batch and bidshade_predict_win_probability."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bidshade.core.categories import FNV_OFFSET_BASIS, hash_category
from bidshade.core.jit import kernel, outlined_kernel
from bidshade.core.memory import view_memory
from bidshade.core.prices import MAX_TICKS, Tick, is_valid_price
from bidshade.export.native.loader import view_header
from bidshade.export.native.records import MODEL, REQUEST, RESULT, WORKSPACE_MAGIC
from bidshade.export.native.requests import (
    AuctionBuffers,
    decode_features,
    resolve_campaign,
    validate_request,
    view_string,
)
from bidshade.export.native.workspace import bind_workspace, get_address, view_workspace
from bidshade.export.status import Status
from bidshade.shading.bids import KernelBidContext
from bidshade.shading.limits import NO_LIMIT, KernelLimits
from bidshade.shading.policy import MAX_FEATURES, Auction, Model, Policy
from bidshade.shading.runtime.arrays import create_constants_dtype, create_scratch_dtype, create_state_dtype, view_model
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.decoding import create_auction
from bidshade.shading.runtime.pricing import Pacing, create_price_kernel, create_probability_kernel

# Takes the policy's index, then the arguments of `score_auction` as one tuple.
PolicyDispatcher = Callable[[int, tuple[Any, ...]], tuple[float, int]]


@kernel
def _predict_nothing(model: Model, auction: Auction, price: float) -> float:
    return 0.0


@kernel
def _dispatch_nothing(policy_index: int, arguments: tuple[Any, ...]) -> tuple[float, int]:
    return 0.0, NO_LIMIT


def _add_policy(policy: Policy, dispatch_others: PolicyDispatcher) -> PolicyDispatcher:
    """Return a dispatcher in which `policy` has index 0, before the policies of `dispatch_others`."""
    compute_price = create_price_kernel(policy)
    predict_at_price = create_probability_kernel(policy) if policy.predict_win_probability else _predict_nothing
    state_dtype, scratch_dtype = create_state_dtype(policy), create_scratch_dtype(policy)
    constants_dtype, row_type = create_constants_dtype(policy), np.dtype(policy.row_type)

    @kernel
    def score_auction(
        address: int, context: KernelBidContext, auction: Auction, pace: float, limits: KernelLimits, price: float
    ) -> tuple[float, int]:
        """Return the bid and its binding limit if `price` is NaN, and otherwise the win probability at `price`."""
        model = view_model(address, state_dtype, scratch_dtype, constants_dtype, row_type)
        if not math.isnan(price):
            return predict_at_price(model, auction, price), NO_LIMIT
        bid = compute_price(model, context, auction, Pacing(pace, 1.0, MAX_TICKS + 1), limits, False)
        return bid.price, bid.binding_limit

    @outlined_kernel
    def dispatch(policy_index: int, arguments: tuple[Any, ...]) -> tuple[float, int]:
        return dispatch_others(policy_index - 1, arguments) if policy_index else score_auction(*arguments)

    return dispatch


def create_score_function(policies: Sequence[Policy]) -> Callable[..., int]:
    """Return the entry point that serves snapshots of `policies`, indexed by `MODEL.policy_index`."""
    dispatch: PolicyDispatcher = _dispatch_nothing
    for policy in reversed(policies):
        dispatch = _add_policy(policy, dispatch)
    capabilities = tuple(
        (policy.supports_win_rate, policy.supports_goals, policy.predict_win_probability is not None)
        for policy in policies
    )

    @kernel
    def score_request(model: Any, workspace: Any, request: Any, is_prediction: int, price: float) -> Any:
        """Return the status, then the two results of `score_auction`."""
        header = view_header(model.address)
        tick = Tick(float(header.tick_numerator), float(header.tick_denominator))
        supports_win_rate, supports_goals, has_win_curve = capabilities[model.policy_index]
        status = validate_request(request, tick, supports_win_rate, supports_goals)
        if status != Status.OK:
            return status, 0.0, NO_LIMIT
        if is_prediction and not (has_win_curve and is_valid_price(tick, price)):
            return Status.INVALID_PRICE if has_win_curve else Status.NO_WIN_CURVE, 0.0, NO_LIMIT
        is_valid, goal, goal_target, limits = resolve_campaign(request, workspace, header.campaign_count)
        feature_buffer = view_memory(get_address(workspace.feature_buffer), (2, MAX_FEATURES), np.uint64)
        buffers = AuctionBuffers(tick, feature_buffer[0], feature_buffer[1])
        feature_count = decode_features(request, buffers, workspace.name_keys)
        if feature_count < 0 or not is_valid:
            return Status.INVALID_FEATURES if is_valid else Status.INVALID_CAMPAIGN, 0.0, NO_LIMIT

        context = KernelBidContext(
            request.value, request.floor, request.timestamp, request.win_rate, request.auction == 0, NO_BUDGET,
            request.timestamp, request.current_bid, goal, goal_target,
        )  # fmt: skip
        text = view_string(request.placement, request.placement_length)
        placement = hash_category(text, 0, len(text), FNV_OFFSET_BASIS)
        auction = create_auction(buffers, context, placement, feature_count)  # type: ignore[arg-type]
        random_state = workspace.rng[0]
        workspace.rng[0] = request.seed or random_state
        arguments = (get_address(workspace.layout), context, auction, request.pace, limits, price)
        score, binding_limit = dispatch(model.policy_index, arguments)
        if request.seed:
            workspace.rng[0] = random_state
        return Status.OK, score, binding_limit

    def score_requests(
        model_address: int, workspace_address: int, requests_address: int, count: int, output_address: int,
        is_prediction: int, price: float,
    ) -> int:  # fmt: skip
        """Write `count` results or, with `is_prediction`, one win probability. Return the first error status."""
        if count < 0 or (count and not output_address):
            return Status.INVALID_ARGUMENT.value
        model, workspace = view_memory(model_address, (1,), MODEL)[0], view_workspace(workspace_address)
        is_ready = bool(model_address and workspace_address and requests_address)
        is_ready = is_ready and model.address != 0 and workspace.magic == WORKSPACE_MAGIC
        if is_ready:
            bind_workspace(workspace, model.address)
        requests, first_error = view_memory(requests_address, (count,), REQUEST), Status.OK
        for index in range(count):
            status, score, binding_limit, model_version = Status.INVALID_ARGUMENT, 0.0, NO_LIMIT, np.uint64(0)
            if is_ready:
                status, score, binding_limit = score_request(model, workspace, requests[index], is_prediction, price)
                model_version = view_header(model.address).model_version
            if is_prediction:
                view_memory(output_address, (1,), np.float64)[0] = score
            else:
                result = view_memory(output_address, (count,), RESULT)[index]
                result.price, result.model_version = score, model_version
                result.status, result.binding_limit = status.value, binding_limit
            first_error = status if first_error == Status.OK else first_error
        return first_error.value

    return score_requests
