"""Pricing of one auction: arm assignment, the budget check, the bid id, and the journal event."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any
from zlib import crc32

from msgspec import Struct
from msgspec.structs import astuple

from bidshade.budgeting.budget import normalize_campaign_name
from bidshade.budgeting.controller import MAX_PACING_MULTIPLIER
from bidshade.budgeting.gate import UNRESTRICTED, Allowance
from bidshade.budgeting.goals import Goal, parse_goal
from bidshade.core.categories import format_category
from bidshade.feedback.delays import get_delay_class
from bidshade.feedback.outage import PROBE_FRACTION
from bidshade.service.bidding.assignment import ArmAssigner, get_strictness_key
from bidshade.service.bidding.leases import LeaseManager
from bidshade.service.bidding.limits import PRICE_LIMIT_NAMES, UNLIMITED, CampaignLimits
from bidshade.service.bidding.outbox import Outbox
from bidshade.service.bidding.rollout import RolloutSwitch
from bidshade.service.config import (
    DEFAULT_EXCHANGE,
    HOLDOUT_ARM,
    PASSED_THROUGH_ARM,
    SHADOW_ARM,
    SHADOW_EXPLORED_ARM,
    LimitsConfig,
)
from bidshade.service.ids import IdCipher, SerialAllocator
from bidshade.service.learning.checkpoints import CheckpointManager
from bidshade.service.settings import ServiceSettings
from bidshade.service.storage.identity import ARMS, CURRENCIES, EXCHANGES
from bidshade.service.storage.records import (
    CURRENCY_SHIFT,
    BidEvent,
    BidLogDetails,
    compute_cost_ticks,
    pack_payload,
    unpack_payload,
)
from bidshade.shading.bids import Bid
from bidshade.shading.inputs import FIRST_PRICE
from bidshade.shading.shader import Shader

CONTROL_POLICIES = ("control", "control:explore=1")
_SEED_COUNT = 2**53  # the number of distinct values of `random.random`
_UNLIMITED_ALLOWANCE = Allowance(1.0, 0, UNRESTRICTED, 1.0)
_get_delay_class = lru_cache(maxsize=256)(get_delay_class)


class Opportunity(Struct, gc=False):
    """An auction to price. Prices are CPM in the service's currency."""

    value: float
    floor: float
    placement: str
    features: Mapping[str, Any]
    exchange: str
    campaign: str | None
    timestamp: float | None = None
    win_rate: float | None = None
    auction_type: str = FIRST_PRICE
    quantity: float = 1.0  # impressions billed for a win
    currency: str | None = None  # of the response, and so of its notices
    current_bid: float | None = None  # the buyer's price without bidshade; 0 if it would not bid
    expected_delay_seconds: float = 0.0  # from the auction to the impression; 0 for the default
    is_billable: bool = True  # False if no billing notice can reach the service
    ctr: float = 0.0
    exploration_probability: float = 0.0  # set by `Bidder.draw_arm`
    fee_fraction: float = 0.0  # the exchange's fee, as a fraction of the price
    quality_factor: float = 1.0  # multiplies the value, for an exchange with a low click rate
    is_routed: bool = False  # chosen among several offers of one impression
    is_guaranteed: bool = False  # a deal in which the buyer must bid
    limits: LimitsConfig = UNLIMITED  # from `CampaignLimits.resolve_limits`
    pace: float = 1.0  # the caller's multiplier on the value
    requested_arm: str | None = None  # the caller's own assignment
    auction_id: str | None = None


class Quote(Struct, gc=False):
    """A computed price with no side effects yet. `Bidder.commit_bid` turns it into a bid."""

    bid: Bid
    arm: str
    learning_arm: str | None  # the arm whose model trains on the outcome
    policy: str
    allowance: Allowance
    would_bid: float | None  # the policy's price, in shadow mode
    campaign_number: int  # 0 if the campaign has no budget or goal
    timestamp: float
    pace: float  # the product of the caller's multiplier and the budget's

    def get_binding_limit(self, is_declined: bool) -> str | None:
        """Return `bid.binding_limit`, or "budget" if the bid `is_declined` by the budget after it was priced."""
        return "budget" if is_declined and self.bid.price else self.bid.binding_limit


class Bidder:
    """Prices auctions in three steps: `draw_arm`, `compute_quote` and `commit_bid`."""

    def __init__(
        self, settings: ServiceSettings, checkpoints: CheckpointManager, rollout: RolloutSwitch, leases: LeaseManager,
        outbox: Outbox,
    ) -> None:  # fmt: skip
        self.outbox, self.clock = outbox, outbox.clock
        self._checkpoints, self._leases = checkpoints, leases
        self.cipher = IdCipher(settings.cipher_key)
        self.serials = SerialAllocator(settings.process_epoch)
        self._random = random.Random(f"{settings.config.seed}/{settings.process_epoch}")
        self._draw_uniform = self._random.random
        self.arm_assigner = ArmAssigner(rollout, self.serials, outbox, self._draw_uniform)
        self._control_shader, self._exploration_shader = (
            Shader(policy, int(self._draw_uniform() * _SEED_COUNT), settings.tick) for policy in CONTROL_POLICIES
        )
        for shader in self._control_shader, self._exploration_shader:
            shader.disable_loss_inference()
        self._ticks_per_unit = 1 / settings.tick
        self.apply_settings(settings)

    def apply_settings(self, settings: ServiceSettings) -> None:
        self.settings, self.campaign_limits = settings, CampaignLimits(settings.config.limits)
        numbers = settings.name_registry.ids_by_name
        self._arm_numbers, self._currency_numbers = numbers[ARMS], numbers[CURRENCIES]
        self._get_campaign_number = settings.campaigns.get_campaign_number
        self._exchange_numbers = {name: numbers[EXCHANGES][name] for name in settings.config.exchanges}
        self._default_exchange_number = numbers[EXCHANGES][DEFAULT_EXCHANGE]

    def is_expired(self, serial: int, timestamp: int, ttl_seconds: float) -> bool:
        """Return whether a bid is older than `ttl_seconds`, or has been pruned from the ledger."""
        return self.clock.is_older_than(timestamp, ttl_seconds) or self._checkpoints.state.summary.is_pruned(
            serial, timestamp
        )

    def has_budget(self, campaign: str | None) -> bool:
        return bool(self._get_campaign_number(campaign))

    @contextmanager
    def revert_quotes(self) -> Iterator[None]:
        """On exit, undo the random draws and model updates of the block's `draw_arm` and `compute_quote` calls."""
        with ExitStack() as stack:
            stack.callback(self._random.setstate, self._random.getstate())
            for shader in (self._control_shader, self._exploration_shader, *self._checkpoints.state.shaders.values()):
                stack.enter_context(shader.revert_bids())
            yield

    def draw_bernoulli(self, probability: float) -> bool:
        return probability >= 1 or self._draw_uniform() < probability

    def draw_arm(self, opportunity: Opportunity, campaigns: Iterable[str | None] = ()) -> str:
        """Draw the auction's arm, and set `opportunity.exploration_probability`.

        `campaigns` are those of the buyer's bids on the same impression. They compete, so the strictest rule applies.
        """
        assigner = self.arm_assigner
        rule = assigner.get_rollout_rule(opportunity.exchange, opportunity.campaign)
        for campaign in campaigns:
            rule = min(rule, assigner.get_rollout_rule(opportunity.exchange, campaign), key=get_strictness_key)
        if opportunity.requested_arm != HOLDOUT_ARM:
            opportunity.exploration_probability = assigner.get_exploration_probability(*rule)
        return assigner.draw_arm(*rule, opportunity.requested_arm)

    def get_multiplier_and_goal(self, opportunity: Opportunity, arm: str) -> tuple[float, Goal]:
        """Return the pacing multiplier that the caller and the budget allow, and the campaign's goal."""
        campaign = self._get_campaign_number(opportunity.campaign)
        allowance, goal = self._get_allowance_and_goal(opportunity, campaign, arm, self.clock.get_time())
        max_multiplier = allowance.max_bid * self.settings.tick / (opportunity.value or 1.0)
        multiplier = _combine_multipliers(opportunity, allowance)
        multiplier = multiplier if allowance is _UNLIMITED_ALLOWANCE else min(multiplier, max_multiplier)
        return multiplier, parse_goal(goal, normalize_campaign_name(opportunity.campaign)) if goal else Goal()

    def _get_allowance_and_goal(
        self, opportunity: Opportunity, campaign: int, arm: str, now: float
    ) -> tuple[Allowance, str | None]:
        if not campaign:
            return _UNLIMITED_ALLOWANCE, None
        accounts = self._checkpoints.state.accounts
        value_ticks = opportunity.value * opportunity.quantity * self._ticks_per_unit
        allowance = accounts.get_allowance(
            campaign, self._arm_numbers[arm], opportunity.exchange, now, value_ticks, opportunity.is_guaranteed
        )
        # The leader receives no spooled bids, so its spend estimate cannot include them.
        if self.outbox.spooled_bytes:
            allowance = allowance._replace(reserve_fraction=1.0)
        return allowance, accounts.budgets[campaign].goal

    def compute_quote(self, opportunity: Opportunity, arm: str) -> Quote:
        """Compute the price for `arm`, without reserving budget or recording the auction."""
        state, now = self._checkpoints.state, self.clock.get_time()
        campaign = self._get_campaign_number(opportunity.campaign)
        allowance, goal = self._get_allowance_and_goal(opportunity, campaign, arm, now)
        learning_arm = arm if arm in state.shaders else self._choose_learning_arm(opportunity, arm, goal)
        shader = state.shaders[learning_arm] if learning_arm else self._control_shader
        pace = allowance.multiplier if opportunity.pace == 1 else _combine_multipliers(opportunity, allowance)
        bid, would_bid = _compute_bid(shader, opportunity, now, pace, goal), None
        if arm in (SHADOW_ARM, SHADOW_EXPLORED_ARM):
            shader = self._control_shader if arm == SHADOW_ARM else self._exploration_shader
            sent = _compute_bid(shader, opportunity, now, pace, None)
            would_bid, bid.price, bid.binding_limit = bid.price, sent.price, sent.binding_limit
        elif (
            bid.price
            and arm == learning_arm
            and opportunity.exchange in state.summary.probed_exchanges
            and self._draw_uniform() < PROBE_FRACTION
        ):
            # The exchange reports no wins. Bid the value occasionally, in case the cause is that bids are too low.
            max_bid = opportunity.limits.max_bid
            probe = self._control_shader.bid(opportunity.value, None, opportunity.floor, pace=pace, max_bid=max_bid)
            bid.price, bid.binding_limit = probe.price, probe.binding_limit
        if bid.binding_limit == "pace" and allowance.multiplier < 1:  # the shader receives both multipliers as `pace`
            bid.binding_limit = "budget"
        elif bid.binding_limit == "min_bid" and opportunity.limits.min_bid == opportunity.limits.max_bid:
            bid.binding_limit = "max_bid"  # see `CampaignLimits.resolve_limits`
        policy = "unshaded" if shader is self._control_shader and opportunity.current_bid is None else shader.policy
        return Quote(bid, arm, learning_arm, policy, allowance, would_bid, campaign, now, pace)

    def apply_limits(self, opportunity: Opportunity, price: float) -> tuple[float | None, str | None]:
        """Return an unshaded CPM `price` moved into the limits (None for no bid), and the binding limit."""
        limits = opportunity.limits
        bid = self._control_shader.bid(
            opportunity.value, None, opportunity.floor, current_bid=price, min_bid=limits.min_bid,
            max_bid=limits.max_bid, max_shade=limits.max_shade,
        )  # fmt: skip
        return (bid.price, bid.binding_limit) if bid.binding_limit in PRICE_LIMIT_NAMES else (price, None)

    def _choose_learning_arm(self, opportunity: Opportunity, arm: str, goal: str | None) -> str | None:
        """Return the policy arm, if any, that prices and trains on an auction assigned to the reserved `arm`."""
        if arm in (SHADOW_ARM, SHADOW_EXPLORED_ARM):
            return opportunity.requested_arm or self.arm_assigner.draw_policy_arm()
        if arm != PASSED_THROUGH_ARM or opportunity.auction_type == FIRST_PRICE:
            return None
        # A goal also counts second-price wins, on traffic where the policy is rolled out.
        rule = self.arm_assigner.get_rollout_rule(opportunity.exchange, opportunity.campaign)
        drawn_arm = self.arm_assigner.draw_arm(*rule, opportunity.requested_arm)
        if not (shader := self._checkpoints.state.shaders.get(drawn_arm)):
            return None
        targets = (parse_goal(goal).target,) if goal else map(shader.parameters.get, ("roas", "keep_value"))
        return drawn_arm if any(targets) else None

    def commit_bid(
        self, opportunity: Opportunity, quote: Quote, price: float | None, trains: bool = True
    ) -> str | None:
        """Reserve budget for `price`, record the auction, and return the bid id.

        Return None if `price` is None or the budget does not cover it. The outcome trains a model only if `trains`.
        """
        delay_class = self._checkpoints.state.summary.delay_classes.get(opportunity.exchange, 0)
        if opportunity.expected_delay_seconds:
            delay_class = max(delay_class, _get_delay_class(opportunity.expected_delay_seconds))
        phase = self.arm_assigner.get_or_create_caller_phase() if quote.arm == opportunity.requested_arm else None
        serial = self.serials.allocate_serials(delay_class, 1, phase)
        timestamp, tick_scale, bid, arm = int(quote.timestamp), self._ticks_per_unit, quote.bid, quote.arm
        campaign = quote.campaign_number
        if opportunity.currency:
            serial |= self._currency_numbers[opportunity.currency] << CURRENCY_SHIFT
        exchange = self._exchange_numbers.get(opportunity.exchange, self._default_exchange_number)
        net_value = opportunity.value - opportunity.fee_fraction * (price or 0.0)
        packed, reserved = pack_payload(
            serial, timestamp, (price or 0.0) * tick_scale, net_value * tick_scale, opportunity.quantity,
            crc32(opportunity.placement.encode()), campaign, self._arm_numbers[arm], exchange,
        ), 0  # fmt: skip
        if campaign and price:
            payload = unpack_payload(packed)  # so that the cost is rounded exactly as the leader rounds it
            period = self._checkpoints.state.accounts.get_period_index(campaign, timestamp)
            cost = compute_cost_ticks(payload.price_ticks, payload.quantity)
            # Stochastic rounding is unbiased.
            reserved = int(cost * quote.allowance.reserve_fraction + self._draw_uniform())
            # A guaranteed bid may overdraw its lease, unless events are spooled and the account is therefore stale.
            overdraft = quote.allowance.max_bid // 2 * (opportunity.is_guaranteed and not self.outbox.spooled_bytes)
            if cost > quote.allowance.max_bid or not self._leases.try_spend(campaign, period, reserved, overdraft):
                self.outbox.counters["no_bid:budget"] += 1
                payload.price_ticks, price, trains, reserved = 0.0, None, False, 0
                packed = pack_payload(*astuple(payload))
        elif quote.allowance.multiplier < 1:
            self.outbox.counters["no_bid:budget"] += 1
        context = bid.context if trains and (arm != PASSED_THROUGH_ARM or quote.learning_arm) else None
        event = BidEvent(
            packed, opportunity.exchange, opportunity.placement, context, price or 0.0,
            self._arm_numbers[quote.learning_arm] if quote.learning_arm else 0, (quote.would_bid or 0.0) * tick_scale,
            opportunity.is_billable, reserved, opportunity.ctr, "" if campaign else opportunity.campaign or "",
            opportunity.exploration_probability, opportunity.value * opportunity.is_routed,
            format_category(opportunity.features.get("domain")),
        )  # fmt: skip
        if self.settings.config.bid_log and context:
            event.log_details = self._create_log_details(opportunity, quote, price)
        self.outbox.events.append(event)
        return self.cipher.encrypt_id(packed) if price else None

    def _create_log_details(self, opportunity: Opportunity, quote: Quote, price: float | None) -> BidLogDetails:
        details, context = BidLogDetails(opportunity.auction_id), quote.bid.context
        if quote.learning_arm:
            shader = self._checkpoints.state.shaders[quote.learning_arm]
            details.model_version = shader.outcome_count
            if price and context.shaded and shader.definition.predict_win_probability:
                details.win_probability = shader.predict_win_probability(context, price)
        return details


def _combine_multipliers(opportunity: Opportunity, allowance: Allowance) -> float:
    return min(opportunity.pace * allowance.multiplier, MAX_PACING_MULTIPLIER)


def _compute_bid(shader: Shader, opportunity: Opportunity, now: float, pace: float, goal: str | None) -> Bid:
    """Call `shader.bid` with the arguments that its policy supports. A control ignores fees and click quality."""
    policy, value, limits = shader.definition, opportunity.value, opportunity.limits
    return shader.bid(
        value if policy.is_control else value * opportunity.quality_factor / (1 + opportunity.fee_fraction),
        opportunity.placement, opportunity.floor, opportunity.features,
        now if opportunity.timestamp is None else opportunity.timestamp, opportunity.campaign,
        opportunity.win_rate if policy.supports_win_rate else None, opportunity.auction_type, None, pace,
        opportunity.current_bid, goal if policy.supports_goals else None, limits.min_bid, limits.max_bid,
        limits.max_shade,
    )  # fmt: skip
