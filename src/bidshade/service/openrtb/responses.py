"""Shading of an OpenRTB BidResponse. Fields that bidshade does not change are returned byte for byte."""

import math
import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from bidshade.core.errors import InputError
from bidshade.core.prices import (
    Tick,
    compute_bid_range,
    compute_matching_ticks,
    is_valid_price,
    price_to_ticks,
    round_up_to_ticks,
    ticks_to_price,
)
from bidshade.service.bidding.bidder import Bidder, Opportunity
from bidshade.service.bidding.limits import PRICE_LIMIT_NAMES, UNLIMITED
from bidshade.service.config import DEFAULT_TIMEOUT_SECONDS, PASSED_THROUGH_ARM
from bidshade.service.errors import HttpError
from bidshade.service.openrtb import requests
from bidshade.service.openrtb.bid_options import BidOptions, compute_limited_range, parse_bid_options
from bidshade.service.openrtb.notices import NoticeParser
from bidshade.service.openrtb.requests import (
    BidResponse,
    EmptyArray,
    Envelope,
    Impression,
    PassThroughError,
    ResponseBid,
    convert_price,
    get_member,
    is_flag_set,
    parse_number,
    parse_number_or_zero,
)

_ID_MACRO_PATTERN = re.compile(  # ${BIDSHADE_ID}, also URL-encoded once or twice, or JSON-escaped
    rb"(?:\$|%(?:25)?24|\\u0024)(?:\{|%(?:25)?7[Bb]|\\u007[Bb])BIDSHADE_ID(?:\}|%(?:25)?7[Dd]|\\u007[Dd])"
)
_NOTICE_KINDS_BY_FIELD = {"nurl": "win", "burl": "billing", "lurl": "loss"}
_MAX_FEEDBACK_ITEMS = 500

_encode_json = msgspec.json.Encoder().encode
_decode_response = msgspec.json.Decoder(BidResponse | EmptyArray | None).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode


class BidEdit(Struct, gc=False):
    """The changes to make to one bid."""

    price: float | None  # CPM in the response's currency; None keeps the original price
    extension: dict[str, Any]  # replaces ext.bidshade, so that the buyer's value never reaches the exchange


class ImpressionCapacity(Struct, gc=False):
    """The remaining capacity of one impression, and the arm that its bids share. Only a pod holds several ads."""

    arm: str
    ad_count: float
    duration_seconds: float
    lowest_price: float = math.inf  # of the bids that fit in it so far


class ResponseShader:
    """Shades the response of one `/v1/openrtb` request."""

    def __init__(self, bidder: Bidder, envelope: Envelope) -> None:
        self._bidder, self._config = bidder, bidder.settings.config
        self._request, self._raw_response = envelope.request, bytes(envelope.response)
        self._exchange = requests.parse_category(envelope.exchange)
        self._requested_arm, self._auction_id = envelope.arm, requests.format_auction_id(self._request.id)
        bidder.arm_assigner.validate_requested_arm(envelope.arm)
        self._exchange_config = self._config.get_exchange_config(self._exchange)
        self._impressions: dict[str, Impression | None] = {}
        for impression in self._request.imp:  # a duplicate id is ambiguous, so it maps to None
            name = str(impression.id)
            self._impressions[name] = None if name in self._impressions else impression
        self._remaining_capacity: dict[str, ImpressionCapacity] = {}
        self._campaigns_by_impression: dict[str, set[str | None]] = {}  # filled only if there are several bids
        # A timeout below the default indicates that this exchange's notices are faster than the formats' defaults.
        self._delay_scale = min(self._exchange_config.timeout / DEFAULT_TIMEOUT_SECONDS, 1.0)

    def shade_response(self) -> bytes:
        """Return the response as JSON, with each bid shaded, passed through or removed."""
        try:
            response = _decode_response(self._raw_response) or BidResponse()
        except msgspec.ValidationError as error:
            raise InputError(f"in response: {error}") from error
        if is_test := is_flag_set(self._request.test):
            self._bidder.outbox.counters["passed:test"] += 1
        seats = response.seatbid or []
        bids = [(seat, bid) for seat in seats for bid in seat.bid or ()]
        if len(bids) > requests.MAX_BIDS:
            raise InputError(f"a response may have at most {requests.MAX_BIDS} bids, got {len(bids)}")
        options = {id(bid): parse_bid_options(bid) for _, bid in bids}  # validated before any bid is committed
        if self._request.ext and not is_test:
            self._record_google_feedback()
        if not bids or (is_test and all(get_member(bid.ext, "bidshade") is None for _, bid in bids)):
            return self._raw_response if self._raw_response.startswith(b"{") else b"{}"
        if len(bids) > 1:
            # The highest bids take an impression's capacity first.
            bids.sort(key=lambda pair: -parse_number_or_zero(pair[1].price))
            for _, bid in bids:
                self._campaigns_by_impression.setdefault(str(bid.impid), set()).add(_get_campaign(bid))
        currency, edits = requests.parse_currency(response.cur), {}
        for seat, bid in bids:
            is_grouped = is_flag_set(seat.group) and len(seat.bid or ()) > 1
            edits[id(bid)] = (
                BidEdit(None, {"reason": "test"})
                if is_test
                else self._compute_bid_edit(bid, options[id(bid)], currency, is_grouped)
            )

        fields: dict[str, Any] = _decode_fields(self._raw_response)
        raw_seats: list[dict[str, Any]] = _decode_objects(fields["seatbid"])
        fields["seatbid"] = []
        for seat, raw_seat in zip(seats, raw_seats, strict=True):
            if seat.bid:
                pairs = zip(seat.bid, _decode_objects(raw_seat["bid"]), strict=True)
                raw_seat["bid"] = [
                    self._apply_bid_edit(bid, raw, edit) for bid, raw in pairs if (edit := edits[id(bid)])
                ]
                # Remove a seat that has no bids left, or a group that has lost any.
                if len(raw_seat["bid"]) < (len(seat.bid) if is_flag_set(seat.group) else 1):
                    continue
            fields["seatbid"].append(raw_seat)
        return _encode_json(fields)

    def _compute_bid_edit(
        self, bid: ResponseBid, options: BidOptions, currency: str, is_grouped: bool
    ) -> BidEdit | None:
        """Shade the bid or pass it through. Return None to remove it from the response."""
        campaign, opportunity = _get_campaign(bid), None
        try:
            impression = self._impressions.get(str(bid.impid))
            rate, price = self._config.get_currency_rate(currency), parse_number(bid.price, "bad_price")
            extension = get_member(bid.ext, "bidshade")
            if rate is None:
                raise PassThroughError("no_rate")
            if bid.price is True or not self._is_valid_price(price, rate):
                raise PassThroughError("bad_price")
            raw_value = get_member(extension, "value")
            stated_value = 0.0 if raw_value is None or raw_value is True else parse_number_or_zero(raw_value)
            has_value = self._is_valid_price(stated_value, rate)
            value = stated_value if has_value else price
            if impression is None:
                raise PassThroughError("unknown_impression")
            placement, features = requests.extract_features(self._request, impression, bid, self._exchange)
            opportunity = Opportunity(
                convert_price(value, 1 / rate), 0.0, placement, features, self._exchange, campaign, currency=currency,
                quantity=requests.get_quantity(self._request, impression),
                current_bid=convert_price(price, 1 / rate) if has_value else None,
                ctr=min(parse_number_or_zero(get_member(extension, "ctr")), 1.0) if extension else 0.0,
                expected_delay_seconds=requests.get_declared_delay_seconds(impression, bid)
                or requests.get_default_delay_seconds(self._request, impression) * self._delay_scale,
                # No billing notice can arrive if the buyer's `nurl` has the id macro and its `burl` does not.
                is_billable="BIDSHADE_ID" not in str(bid.nurl) or "BIDSHADE_ID" in str(bid.burl)
                or bool(self._config.public_url and not bid.burl),
                limits=self._bidder.campaign_limits.resolve_limits(campaign, options.convert_limits(rate)),
                pace=1.0 if options.pace is None else options.pace, requested_arm=self._requested_arm,
                auction_id=self._auction_id,
            )  # fmt: skip
            opportunity.is_guaranteed = bool(impression.pmp) and requests.is_guaranteed(impression, bid)
            if raw_value is not None and not has_value:
                raise PassThroughError("bad_value")
            if is_grouped:
                raise PassThroughError("group")
            floor = self._compute_floor(impression, bid, currency, rate)
            return self._shade_bid(opportunity, value, floor, rate, impression, bid)
        except PassThroughError as reason:
            self._bidder.outbox.counters[f"passed:{reason}"] += 1
            if opportunity and impression and rate:
                return self._pass_bid_through(opportunity, impression, bid, rate, str(reason))
            # The cost is unknown, so it cannot be charged to a budget or compared with `max_bid`.
            limits = self._bidder.campaign_limits.resolve_limits(campaign, options.convert_limits(1.0))
            is_restricted = self._bidder.has_budget(campaign) or limits.max_bid is not None
            is_allowed = not is_restricted and (options.pace is None or self._bidder.draw_bernoulli(options.pace))
            return BidEdit(None, {"reason": str(reason)}) if is_allowed else None

    def _is_valid_price(self, price: float, rate: float) -> bool:
        return price > 0 and is_valid_price(self._bidder.settings.exact_tick, price if rate >= 1 else price / rate)

    def _compute_floor(self, impression: Impression, bid: ResponseBid, currency: str, rate: float) -> float:
        """Return the floor as CPM in the response's currency. Raise PassThroughError if the bid cannot be shaded."""
        currencies = self._request.cur
        currencies = currencies if type(currencies) is list else [currencies or currency]
        if currencies and currency not in currencies and currency not in map(requests.parse_currency, currencies):
            raise PassThroughError("currency_not_allowed")
        deal = requests.find_deal(impression, bid) if impression.pmp or bid.dealid is not None else None
        if deal or self._request.at != 1:
            requests.validate_first_price(self._request, deal, self._exchange_config.auction)
        floor, floor_currency = requests.resolve_floor(impression, bid, deal)
        if not floor or floor_currency == currency:
            return floor
        floor_rate = self._config.get_currency_rate(floor_currency)
        if floor_rate is None:
            raise PassThroughError("no_rate")
        return convert_price(floor, rate / floor_rate)

    def _shade_bid(
        self, opportunity: Opportunity, value: float, floor: float, rate: float, impression: Impression,
        bid: ResponseBid,
    ) -> BidEdit | None:  # fmt: skip
        """Price and commit the bid. `value` and `floor` are in the response's currency, whose rate is `rate`."""
        tick = self._bidder.settings.exact_tick
        if floor > value:
            raise PassThroughError("under_floor")
        opportunity.floor = convert_price(floor, 1 / rate)
        _validate_tick_in_range(tick, floor, value)
        if rate != 1:  # the policy prices in the service's currency
            _validate_tick_in_range(tick, opportunity.floor, opportunity.value)
        imp_id = str(impression.id)
        capacity = self._remaining_capacity.get(imp_id) or ImpressionCapacity(
            self._bidder.draw_arm(opportunity, self._campaigns_by_impression.get(imp_id, ())),
            *requests.get_pod_capacity(impression),
        )
        # A bid that exceeds the capacity is priced below those that fit. It trains no model, as it may lose to them.
        seconds = parse_number_or_zero(bid.dur)
        is_excess = capacity.lowest_price < math.inf and (capacity.ad_count < 1 or seconds > capacity.duration_seconds)
        arm, lowest_price = capacity.arm, capacity.lowest_price
        quote = self._bidder.compute_quote(opportunity, arm)
        price, original_price = quote.bid.price, parse_number_or_zero(bid.price)
        if opportunity.current_bid is None:
            is_unshaded = quote.policy == "unshaded" and quote.pace >= 1
        else:
            is_unshaded = quote.policy == "control" or price == opportunity.current_bid
        if is_unshaded and opportunity.limits is not UNLIMITED:
            # `price` may have been rounded down to a tick, so the original price can exceed `max_bid` when it does not.
            _, limit = self._bidder.apply_limits(opportunity, opportunity.current_bid or opportunity.value)
            is_unshaded = limit is None and quote.bid.binding_limit not in PRICE_LIMIT_NAMES
        if price and is_unshaded and not (is_excess and arm == quote.learning_arm and quote.policy != "unshaded"):
            price = original_price
        elif price and (is_excess or rate != 1):
            low, high = compute_limited_range(tick, opportunity, price, floor, value, rate)
            max_ticks = min(high, round_up_to_ticks(tick, lowest_price) - 1) if is_excess else high
            ticks = max(min(compute_matching_ticks(tick, price * rate), max_ticks), low)
            price = ticks_to_price(tick, ticks) if low <= high else None
        id = self._bidder.commit_bid(opportunity, quote, price and convert_price(price, 1 / rate), trains=not is_excess)
        if id is None or price is None:
            return None
        if not is_excess:
            self._remaining_capacity[imp_id] = ImpressionCapacity(
                arm, capacity.ad_count - 1, capacity.duration_seconds - seconds, min(lowest_price, price)
            )
        extension: dict[str, Any] = {"id": id, "arm": arm, "policy": quote.policy}
        if quote.would_bid:
            extension["would_bid"] = convert_price(quote.would_bid, rate)
        if quote.bid.binding_limit:
            extension["binding_limit"] = quote.bid.binding_limit
        return BidEdit(None if price == original_price else price, extension)

    def _pass_bid_through(
        self, opportunity: Opportunity, impression: Impression, bid: ResponseBid, rate: float, reason: str
    ) -> BidEdit | None:
        """Keep the bid's price unless a limit binds. Pacing therefore removes a random fraction of such bids."""
        quote = self._bidder.compute_quote(opportunity, PASSED_THROUGH_ARM)
        original_price = opportunity.current_bid or opportunity.value
        price: float | None = original_price
        limit = None
        if opportunity.limits is not UNLIMITED:
            opportunity.floor = self._find_floor(impression, bid)
            price, limit = self._bidder.apply_limits(opportunity, original_price)
        is_allowed = self._bidder.draw_bernoulli(quote.pace)
        id = self._bidder.commit_bid(opportunity, quote, price if is_allowed else None)
        if id is None or price is None:
            return None
        if limit is None:
            return BidEdit(None, {"id": id, "reason": reason})
        return BidEdit(convert_price(price, rate), {"id": id, "reason": reason, "binding_limit": limit})

    def _find_floor(self, impression: Impression, bid: ResponseBid) -> float:
        """Return the floor or the deal's fixed price as CPM in the service's currency, or 0 if it is unknown."""
        with suppress(PassThroughError):
            floor, currency = requests.resolve_floor(impression, bid, requests.find_deal(impression, bid))
            if (rate := self._config.get_currency_rate(currency)) and self._is_valid_price(floor, rate):
                return convert_price(floor, 1 / rate)
        return 0.0

    def _apply_bid_edit(self, bid: ResponseBid, fields: dict[str, Any], edit: BidEdit) -> Raw:
        """Return the bid's JSON with the new price, `ext.bidshade`, default notice URLs and the id macro expanded."""
        if edit.price is not None:
            fields["price"] = edit.price
        extension: dict[str, Any] = {"bidshade": edit.extension}
        if id := edit.extension.get("id"):
            if self._exchange_config.google:
                extension["event_notification_token"] = {"payload": id}
            for name, kind in _NOTICE_KINDS_BY_FIELD.items() if self._config.public_url else ():
                if not getattr(bid, name):
                    fields[name] = self._format_notice_url(kind, id, bid)
        raw_ext = bytes(fields.get("ext", b"null"))
        if raw_ext in (b"null", b"[]"):
            fields["ext"] = extension
        elif raw_ext.startswith(b"{"):  # an `ext` that is not an object is left unchanged
            fields["ext"] = extension | _decode_fields(raw_ext) | {"bidshade": edit.extension}
        text = _encode_json(fields)
        # Expand the macro in every field, including markup and VAST. An id needs no escaping in JSON, XML or URLs.
        if id:
            text = text.replace(b"${BIDSHADE_ID}", id.encode())
            if b"BIDSHADE_ID" in text:
                text = _ID_MACRO_PATTERN.sub(id.encode(), text)
        return Raw(text)

    def _format_notice_url(self, kind: str, id: str, bid: ResponseBid) -> str:
        exchange, impression = self._exchange_config, self._impressions.get(str(bid.impid))
        query = f"id={id}&price={exchange.price_macro}&min_to_win={exchange.min_to_win_macro}"
        if kind == "loss":
            query += "&loss=${AUCTION_LOSS}"
        elif impression and requests.get_quantity(self._request, impression) != 1:
            query += "&multiplier=${AUCTION_MULTIPLIER}"
        return f"{str(self._config.public_url).rstrip('/')}/v1/notice/{kind}?{query}"

    def _record_google_feedback(self) -> None:
        """Record the outcomes of earlier bids from the request's `ext.bid_feedback`. Invalid items are skipped."""
        feedback, outbox = get_member(self._request.ext, "bid_feedback"), self._bidder.outbox
        for item in feedback[:_MAX_FEEDBACK_ITEMS] if isinstance(feedback, list) else ():
            id = get_member(get_member(item, "event_notification_token"), "payload")
            status, min_to_win = get_member(item, "creative_status_code"), get_member(item, "minimum_bid_to_win")
            with suppress(HttpError, PassThroughError):
                parser = NoticeParser(self._bidder, str(id))
                mediation_cpm = parse_number(get_member(item, "sampled_mediation_cpm_ahead_of_auction_winner"))
                min_to_win = None if min_to_win is None else parse_number(min_to_win)
                notice = parser.parse_google_feedback(int(parse_number(status)) or None, min_to_win, mediation_cpm)
                outbox.events.append(notice)


def _get_campaign(bid: ResponseBid) -> str | None:
    return None if bid.cid is None else str(bid.cid)


def _validate_tick_in_range(tick: Tick, floor: float, value: float) -> None:
    if price_to_ticks(tick, value - floor) < 2:  # a wider range always contains a tick
        low, high = compute_bid_range(tick, floor, value)
        if low > high:
            raise PassThroughError("no_tick_in_range")
