"""The JSON bodies of the API, except OpenRTB's. Class docstrings are published in /openapi.json."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from bidshade.core.timestamps import MAX_TIMESTAMP_SECONDS
from bidshade.service.config import (
    MoneyAmount,
    OverspendFraction,
    Pace,
    PeriodSeconds,
    Price,
    Proportion,
    RolloutMode,
    RolloutRule,
    TrialNumber,
    UnixSeconds,
)
from bidshade.service.learning.state import MAX_ROUTED_EXCHANGE_COUNT
from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.runtime.runner import MAX_OFFERS

ShortString = Annotated[str, Meta(max_length=256)]
CampaignId = Annotated[str, Meta(min_length=1, max_length=256)] | int
Timestamp = Annotated[float, Meta(ge=0, le=MAX_TIMESTAMP_SECONDS)] | ShortString


class RequestBody(Struct, forbid_unknown_fields=True):
    """Base class of request bodies. Unknown fields are errors: ignoring a misspelt `floor` would bid under it."""


class CandidateBody(RequestBody):
    """An ad in the buyer's internal auction. Its value is `cpm`, or `cpc` * `ctr` * 1000."""

    id: ShortString | int | None = None
    cpm: Price | None = None
    cpc: Price | None = None
    ctr: Proportion | None = None
    campaign: ShortString | int | None = None


class BidBody(RequestBody):
    """An auction to price. Prices are CPM in the service's currency.

    Set either `value`, the impression's value to the buyer, or `candidates`, of which the most valuable is bid for.
    `current_bid` is the price that the buyer would bid without bidshade. `win_rate` is a target win probability.
    `exp` is the expected number of seconds until the impression. Only a first-price `auction` is shaded.
    `min_bid`, `max_bid` and `max_shade` override the campaign's limits. `pace` multiplies the value, together with the
    budget's multiplier. `auction_id` is copied to the bid log. `arm` is an arm's name or "holdout", and replaces the
    service's random assignment.
    """

    value: Price | None = None
    candidates: Annotated[list[CandidateBody], Meta(max_length=1_000)] | None = None
    placement: ShortString | int | None = None
    floor: Price | None = None
    features: (
        Annotated[dict[ShortString, ShortString | int | float | bool | None], Meta(max_length=MAX_FEATURES)] | None
    ) = None
    exchange: ShortString | None = None
    campaign: ShortString | int | None = None
    timestamp: Timestamp | None = None
    win_rate: Annotated[float, Meta(gt=0, le=1)] | None = None
    auction: Literal["first-price", "second-price", "fixed-price"] = "first-price"
    current_bid: Price | None = None
    exp: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    ctr: Proportion | None = None
    min_bid: Price | None = None
    max_bid: Price | None = None
    max_shade: Proportion | None = None
    pace: Pace | None = None
    auction_id: ShortString | int | None = None
    arm: ShortString | None = None


class BidReply(Struct, omit_defaults=True):
    """The price to bid, as CPM, and the `id` to report the outcome with. Both are null if there is no bid.

    `would_bid` is the policy's price in shadow mode. `candidate` is the id of the selected candidate.
    `binding_limit` names what determined the price or prevented a bid, if not the policy alone.
    """

    id: str | None
    price: float | None
    policy: str
    arm: str
    would_bid: float | None = None
    candidate: Any = None
    binding_limit: str | None = None


class ExplainReply(Struct):
    """What `/v1/bid` would reply now, with the predictions of the model of the arm `model_arm`.

    `chance` is the win probability at `price`, and `chances` that at each of `prices`. `expected_surplus` is money
    (CPM / 1000). `contributions` are the inputs' effects on the log-odds of winning. If no model predicts win
    probabilities for the auction, `model_arm` and the predictions are null or empty.
    """

    price: float | None
    policy: str
    arm: str
    would_bid: float | None
    candidate: Any
    binding_limit: str | None
    model_arm: str | None = None
    model_version: int | None = None
    chance: float | None = None
    expected_surplus: float | None = None
    prices: list[float] = []
    chances: list[float] = []
    contributions: dict[str, float] = {}


class FeedbackBody(RequestBody):
    """The outcome of the bid with this `id`. Set at least one of `won`, `clicked` and `converted`.

    `min_to_win` is the lowest bid that would have won, and `price` (or its synonym `paid`) the price paid, as CPM.
    `submitted_price` is the CPM that was sent, if the caller changed the bid. It requires `won`, and 0 with
    `won: false` means that the bid was not sent.
    """

    id: str
    won: bool | None = None
    min_to_win: Price | None = None
    price: Price | None = None
    paid: Price | None = None
    clicked: bool = False
    converted: bool = False
    submitted_price: Price | None = None


class OfferBody(BidBody):
    """One exchange's offer of an impression: a `/v1/bid` body, and the exchange's `fee` as a fraction of the price."""

    fee: Proportion = 0.0


MAX_BATCH_SIZE = 1_000
BidBatch = Annotated[list[BidBody], Meta(max_length=MAX_BATCH_SIZE)]
FeedbackOrBatch = FeedbackBody | Annotated[list[FeedbackBody], Meta(max_length=MAX_BATCH_SIZE)]


class RouteBody(RequestBody):
    """Either the `offers` of one impression, as an array or keyed by exchange, or the `exchanges` available now.

    `arm` and `auction_id` are as in `/v1/bid`, and apply to all offers.
    """

    offers: (
        Annotated[list[OfferBody], Meta(min_length=1, max_length=MAX_OFFERS)]
        | Annotated[dict[ShortString, OfferBody], Meta(min_length=1, max_length=MAX_OFFERS)]
        | None
    ) = None
    exchanges: Annotated[list[ShortString], Meta(min_length=1, max_length=MAX_ROUTED_EXCHANGE_COUNT)] | None = None
    arm: ShortString | None = None
    auction_id: ShortString | int | None = None


class RouteReply(Struct, omit_defaults=True):
    """The selected `exchange`, and the `order` in which to try exchanges. For offers, also the fields of a bid."""

    id: str | None
    exchange: str | None
    order: list[str]
    price: float | UnsetType | None = UNSET
    policy: str | None = None
    arm: str | None = None
    would_bid: float | None = None
    binding_limit: str | None = None


class RouteFeedbackBody(RequestBody):
    """The outcome of a `/v1/route` choice: `price` or `clicked` for an impression, or `won: false`.

    `exchange` defaults to the first of the choice's `order`. `submitted_price` is as in `/v1/feedback`, for `offers`.
    """

    id: str
    clicked: bool = False
    price: Annotated[float, Meta(ge=0, le=1e15)] | None = None
    won: bool = True
    exchange: ShortString | None = None
    submitted_price: Price | None = None


RolloutRules = Annotated[dict[ShortString, RolloutRule | None], Meta(max_length=10_000)]


class RolloutBody(RequestBody):
    """The rollout settings to change. Omitted ones keep their values, and a null rule is removed.

    `share` is the fraction of traffic that `mode` applies to. In shadow mode, `explore` is the fraction of bids that
    are randomized, and `explore_cost` the maximum fraction that this may add to spend. `guard` stops an arm that is
    significantly worse than the holdout, until `trial` changes.
    """

    mode: RolloutMode | None = None
    share: Proportion | None = None
    explore: Proportion | None = None
    explore_cost: Proportion | None = None
    guard: bool | None = None
    trial: TrialNumber | None = None
    campaigns: RolloutRules | None = None
    exchanges: RolloutRules | None = None


class BudgetBody(RequestBody):
    """A campaign's budget. Omitted fields keep their values, and `remove: true` deletes the budget.

    `amount` is money (CPM / 1000) per `period` seconds. `start` and `end` are Unix seconds, or a date and time.
    The hard limit is `amount` * (1 + `max_overspend`).
    """

    campaign: CampaignId
    amount: MoneyAmount | UnsetType | None = UNSET
    period: PeriodSeconds | UnsetType = UNSET
    start: UnixSeconds | ShortString | UnsetType = UNSET
    goal: ShortString | UnsetType | None = UNSET
    timezone: ShortString | UnsetType | None = UNSET
    end: UnixSeconds | ShortString | UnsetType | None = UNSET
    max_overspend: OverspendFraction | UnsetType = UNSET
    remove: bool = False


class ReconcileBody(RequestBody):
    """A billing report: the money `spent` by a campaign up to the time `until`, on one `exchange` or on all."""

    campaign: CampaignId
    spent: MoneyAmount
    until: Timestamp
    exchange: ShortString | int | None = None


class Accepted(Struct):
    """The request was accepted."""

    ok: bool = True


class Refusal(Struct, omit_defaults=True):
    """An error. `status` is present only in an item of a batch, and is the HTTP status of that item."""

    error: str
    status: int = 0
