"""Selection among paths, the exchanges that offer one impression."""

import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from bidshade.budgeting.goals import Goal, parse_goal
from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.core.spec import parse_policy_name
from bidshade.core.timestamps import parse_timestamp
from bidshade.core.validation import to_float, validate_number
from bidshade.routing.router import Router
from bidshade.shading.bids import BidContext
from bidshade.shading.inputs import encode_categories, validate_features
from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.runtime.budget_calls import NO_BUDGET
from bidshade.shading.runtime.engine import PATH_INPUTS, PATH_ROW
from bidshade.shading.runtime.runner import MAX_OFFERS, get_runner
from bidshade.shading.shader import Shader

_DEFAULT_PACING, NAN = (1.0, Goal()), math.nan  # a pacing multiplier and a goal
_SURPLUS_GOAL_CODE = parse_goal("surplus").code
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are evenly spread over [0, 1)
_MIN_SYNTHETIC_BID_FRACTION = 0.15  # the lowest synthetic bid, as a fraction of the actual bid
_pack_path_inputs, _PATH_BYTES = PATH_INPUTS.pack_into, PATH_ROW.itemsize


class Offer(NamedTuple):
    """One exchange's offer of an impression. All fields but `fee` are as in `Shader.bid`.

    Parameters
    ----------
    value : float
        The impression's value to the buyer, as a CPM.
    placement : optional
        The identifier of the ad slot.
    floor : float, default 0.0
        The seller's minimum CPM.
    features : mapping, optional
        Further features of the auction, by name. The buyer adds "exchange" and "path".
    timestamp : optional
        The time of the auction.
    campaign : optional
        The campaign whose budget applies.
    fee : float, optional
        The exchange's fee as a fraction of the price, from 0 to 1. It overrides the buyer's `fees`.
    current_bid : float, optional
        The CPM that the buyer would bid without bidshade.
    """

    value: float
    placement: Any = None
    floor: float = 0.0
    features: Mapping[str, Any] | None = None
    timestamp: Any = None
    campaign: Any = None
    fee: float | None = None
    current_bid: float | None = None


def build_path_features(exchange: str, placement: Any, features: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `features` plus "exchange" and, if MAX_FEATURES allows, "path", the pair of exchange and placement.

    Paths thus share what is learned about an exchange or a placement, and the pair captures their interaction.
    """
    path = f"{exchange}/{placement if type(placement) is str else format_category(placement)}"
    if features is None:
        return {"exchange": exchange, "path": path}
    merged_features = {**validate_features(features), "exchange": exchange}
    return merged_features if len(merged_features) >= MAX_FEATURES else merged_features | {"path": path}


def supports_path_selection(router: Router, shader: Shader) -> bool:
    """Return whether both policies support `choose_path`. Otherwise the router chooses, and the shader then prices."""
    return shader.definition.estimate_expected_surplus is not None and parse_policy_name(router.policy) == "auto"


def choose_path(
    router: Router, shader: Shader, offers: Mapping[str, Offer], auction_types: Mapping[str, str],
    fees: Mapping[str, float], pacing_by_exchange: Mapping[str, tuple[float, Goal]] | None = None,
    max_bids: Mapping[str, float] | None = None,
) -> tuple[str, float]:  # fmt: skip
    """Return the best offer's exchange, and the fraction of its value to bid for after the click-quality discount.

    `auction_types` maps each exchange that is not first-price to its auction type. The service passes each offer's
    pacing multiplier and goal in `pacing_by_exchange`, and then calls `Router.record_path_bid` itself.
    `max_bids`, by exchange, overrides the `max_bid` of the offers' campaigns.
    """
    # Python overhead dominates the run time, so the common case avoids function calls and conversions.
    runner, encoded_offers, offset, arm_indexes = get_runner(shader), [], 0, router.exchange_indexes
    paths: Any = runner.path_buffer
    if not 0 < len(offers) <= MAX_OFFERS:
        raise InputError(f"offers must have from 1 to {MAX_OFFERS} entries, got {len(offers)}")
    runner.lock.acquire()
    try:
        for exchange, offer in offers.items():
            if type(offer) is not Offer or exchange not in arm_indexes:
                router.get_exchange_index(exchange)  # rejects an unknown exchange
                raise InputError(f"the offer of {exchange!r} must be an Offer, got {offer!r}")
            value, placement, floor, features, timestamp, campaign, fee, current_bid = offer
            if features is None and type(placement) is str:  # the else branch, inlined
                feature_count = 2
                encoded_offers.append(f"{placement}\0exchange\0path\0{exchange}\0{exchange}/{placement}")
            else:
                feature_count = len(features := build_path_features(exchange, placement, features))
                encoded_offers.append(encode_categories(placement, features).decode())
            if type(value) is not float or type(floor) is not float:
                value, floor = to_float(value, "value"), to_float(floor or 0.0, "floor")
            timestamp = local_time = NAN if timestamp is None else parse_timestamp(timestamp)
            account, (multiplier, (code, target)) = (
                NO_BUDGET,
                pacing_by_exchange[exchange] if pacing_by_exchange else _DEFAULT_PACING,
            )
            if campaign is not None and (campaign_entry := runner.campaigns.find_campaign(campaign)):
                account, budget, (code, target) = campaign_entry
                runner.campaigns.register_exchanges([exchange])
                local_time = budget.to_local_time(time.time() if math.isnan(timestamp) else timestamp)
            max_bid = NAN if campaign is None else runner.campaigns.get_limits(campaign).max_bid
            fee = validate_fee(fee) if fee is not None else fees.get(exchange, 0.0) if fees else 0.0
            _pack_path_inputs(
                paths, offset, value / (1.0 + fee), floor, timestamp, NAN, local_time,
                NAN if current_bid is None else validate_number(current_bid, "current_bid", 0, runner.max_price),
                target, exchange not in auction_types, account, code, feature_count, arm_indexes[exchange], value,
                multiplier, max_bids[exchange] if max_bids else max_bid,
            )  # fmt: skip
            offset += _PATH_BYTES
        contexts = "\0".join(encoded_offers).encode(errors="replace")
        if not runner.engine.estimate_paths(runner.arrays.address, contexts, paths, len(encoded_offers)):
            for exchange, offer in offers.items():
                validate_number(offer.value, f"offers[{exchange!r}].value", 0, runner.max_price)
                validate_number(offer.floor or 0.0, f"offers[{exchange!r}].floor", 0, runner.max_price)
            raise InputError("the placements and features of offers must not contain a NUL character")
        return router.find_best_path(paths, len(encoded_offers), not pacing_by_exchange)
    finally:
        runner.lock.release()


def validate_fee(fee: Any) -> float:
    return validate_number(fee, "fee (a fraction of the price)", 0, 1)


def train_on_unshaded_path(
    shader: Shader, context: BidContext, bid: float, won: bool, paid: float, counter: int
) -> None:
    """Train the path's win curve on one synthetic bid below `bid`, whose result the clearing price `paid` reveals.

    `counter` is any running count. It spreads the synthetic bids log-uniformly, and identically in every run.
    """
    quantile = counter % 2**20 * _INVERSE_GOLDEN_RATIO % 1  # the first modulus preserves precision
    min_price = max(context.floor, _MIN_SYNTHETIC_BID_FRACTION * bid, shader.tick)
    # Round up to a tick. The small offsets absorb floating-point error.
    price = math.ceil(min_price * max(bid / min_price, 1.0) ** quantile / shader.tick - 1e-9) * shader.tick + 1e-12
    price = bid if math.isnan(paid) else price  # without a clearing price, only the result of `bid` is known
    shaded_context = replace(context, shaded=True, account_index=NO_BUDGET, goal=_SURPLUS_GOAL_CODE, goal_target=0.0)
    shader.observe_context(shaded_context, price, won and not price < paid, math.nan)
