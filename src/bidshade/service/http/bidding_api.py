"""Handlers of the routes that the bidder and the exchanges call."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict, astuple

from bidshade.core.categories import format_category
from bidshade.core.errors import InputError
from bidshade.routing.choice import validate_exchange_names
from bidshade.service.bidding.bidder import Bidder, Opportunity
from bidshade.service.bidding.limits import create_limits
from bidshade.service.bidding.offer_selection import choose_offer
from bidshade.service.config import PASSED_THROUGH_ARM
from bidshade.service.errors import HttpError
from bidshade.service.failures import STORAGE_COMPONENT
from bidshade.service.http import schemas
from bidshade.service.http.batches import process_batch
from bidshade.service.http.explanations import explain_quote
from bidshade.service.ids import ROUTE_ID_PURPOSE
from bidshade.service.node import Node
from bidshade.service.openrtb.notices import NoticeParser, create_expired_error
from bidshade.service.openrtb.requests import Envelope, format_auction_id
from bidshade.service.openrtb.responses import ResponseShader
from bidshade.service.storage import records
from bidshade.shading.candidates import Candidate, select_candidate
from bidshade.shading.inputs import FIRST_PRICE

_DURABLE_NOTICE_KINDS = (records.WIN, records.BILLED, records.CLICKED, records.CONVERTED)
_ACCEPTED = schemas.Accepted()


class BiddingApi:
    """Handlers for bids, feedback, notices and exchange routing."""

    def __init__(self, node: Node) -> None:
        self._node, self.bidder = node, node.bidder

    def handle_bid(self, body: schemas.BidBody) -> schemas.BidReply:
        (opportunity, winner), bidder = _parse_opportunity(self.bidder, body), self.bidder
        arm = bidder.draw_arm(opportunity) if body.auction == FIRST_PRICE else PASSED_THROUGH_ARM
        quote = bidder.compute_quote(opportunity, arm)
        id = bidder.commit_bid(opportunity, quote, quote.bid.price)
        price, limit = quote.bid.price if id else None, quote.get_binding_limit(id is None)
        return schemas.BidReply(id, price, quote.policy, quote.arm, quote.would_bid, winner and winner.id, limit)

    def handle_explain(self, body: schemas.BidBody) -> schemas.ExplainReply:
        """Price the auction as the next `handle_bid` call would, and leave no trace of it."""
        (opportunity, winner), bidder = _parse_opportunity(self.bidder, body), self.bidder
        with bidder.revert_quotes():
            arm = bidder.draw_arm(opportunity) if body.auction == FIRST_PRICE else PASSED_THROUGH_ARM
            quote = bidder.compute_quote(opportunity, arm)
        shaders = self._node.checkpoints.state.shaders
        return explain_quote(opportunity, quote, shaders, bidder.settings.tick, winner and winner.id)

    def handle_bid_batch(self, bodies: list[schemas.BidBody | Exception]) -> list[Any]:
        return process_batch(self.handle_bid, bodies)

    def handle_openrtb(self, envelope: Envelope) -> bytes:
        return ResponseShader(self.bidder, envelope).shade_response()

    async def handle_feedback(self, body: Any) -> Any:
        """Record one report, or a batch of reports in a single write."""
        if type(body) is not list:
            return await self._record_events(*self._parse_feedback(body))
        reports = process_batch(self._parse_feedback, body)
        await self._record_events(*(notice for notices in reports if type(notices) is list for notice in notices))
        return [_ACCEPTED if type(notices) is list else notices for notices in reports]

    def _parse_feedback(self, body: schemas.FeedbackBody) -> list[records.NoticeEvent]:
        parser, price = NoticeParser(self.bidder, body.id), body.paid if body.price is None else body.price
        if body.won is None and body.submitted_price is not None:
            raise InputError("submitted_price requires won")
        notices = (
            [] if body.won is None else [parser.parse_feedback(body.won, price, body.min_to_win, body.submitted_price)]
        )
        if body.clicked:
            notices.append(parser.create_action_notice(records.CLICKED))
        if body.converted:
            notices.append(parser.create_action_notice(records.CONVERTED))
        if not notices:
            raise InputError("feedback must set won, clicked or converted")
        return notices

    async def handle_notice(self, kind: int, query: Mapping[str, str]) -> schemas.Accepted:
        if "id" not in query:
            raise InputError("the query parameter id is required")
        parser = NoticeParser(self.bidder, query["id"])
        is_action = kind in (records.CLICKED, records.CONVERTED)
        notice = parser.create_action_notice(kind) if is_action else parser.parse_query(kind, query)
        return await self._record_events(notice)

    async def _record_events(self, *events: records.NoticeEvent | records.RouteFeedbackEvent) -> schemas.Accepted:
        """Store `events` before acknowledging them. A standalone process defers loss notices to its next batch."""
        node = self._node
        are_losses = all(
            type(event) is records.NoticeEvent and event.kind not in _DURABLE_NOTICE_KINDS for event in events
        )
        if are_losses and not node.settings.is_store_shared and STORAGE_COMPONENT not in node.failures.causes:
            node.outbox.events += events
        elif not await node.outbox.store_events(*events):
            raise HttpError(503, "cannot write the notice to the journal; retry after 1 s")
        return _ACCEPTED

    def handle_route(self, body: schemas.RouteBody) -> schemas.RouteReply:
        """Choose an exchange and a price for `body.offers`, or else return an order of exchanges to try."""
        state, configured = self._node.checkpoints.state, self._node.settings.config.routing.exchanges
        offers = _parse_offers(self.bidder, body)
        requested = body.exchanges or [offer.exchange for offer in offers]
        available = tuple(requested or configured or (state.router.exchanges if state.router else ()))
        if not available:
            raise InputError("exchanges must be listed in the request, or under [routing] in the configuration")
        for name in available if configured else ():
            if name not in configured:
                raise InputError(f"unknown exchange {name!r}; [routing] has {', '.join(configured)}")
        if offers:
            opportunity, arm = choose_offer(self.bidder, state, offers)
            quote, exchange = self.bidder.compute_quote(opportunity, arm), opportunity.exchange
            id = self.bidder.commit_bid(opportunity, quote, quote.bid.price)
            price, limit = quote.bid.price if id else None, quote.get_binding_limit(id is None)
            return schemas.RouteReply(id, exchange, [exchange], price, quote.policy, arm, quote.would_bid, limit)
        order = state.get_or_create_router(validate_exchange_names(available)).choose(available).order
        serial = self.bidder.serials.allocate_serials(0, len(order))
        payload = records.encode(records.RouteTokenPayload(serial, int(self.bidder.clock.get_time()), order))
        id = self.bidder.cipher.encrypt_id(payload, ROUTE_ID_PURPOSE) if order else None
        return schemas.RouteReply(id, next(iter(order), None), [*order])

    async def handle_route_feedback(self, body: schemas.RouteFeedbackBody) -> schemas.Accepted:
        if self.bidder.cipher.decrypt_id(body.id):  # a response to `offers` has a bid id, not a route id
            is_click_only = body.won and body.clicked and body.price is None and body.submitted_price is None
            feedback = schemas.FeedbackBody(
                body.id, None if is_click_only else body.won, price=body.price, clicked=body.clicked,
                submitted_price=body.submitted_price,
            )  # fmt: skip
            return await self.handle_feedback(feedback)
        packed = self.bidder.cipher.decrypt_id(body.id, ROUTE_ID_PURPOSE)
        if packed is None:
            raise HttpError(404, "the id was not issued by this service's /v1/route")
        if body.submitted_price is not None:
            raise InputError("submitted_price applies only to a choice among offers, which has a price")
        payload = records.decode(packed, type=records.RouteTokenPayload)
        serial, timestamp, order = astuple(payload)
        if self.bidder.is_expired(serial, timestamp, ttl_seconds := self._node.settings.config.horizon):
            raise create_expired_error(ttl_seconds)
        exchange = order[0] if body.exchange is None else body.exchange
        if exchange not in order:
            raise InputError(f"exchange {exchange!r} is not in this choice, whose order is {', '.join(order)}")
        if body.won == (not body.clicked and body.price is None):
            raise InputError("an impression needs its price or a click; a lost bid (won: false) must have neither")
        serial += order.index(exchange)
        event = records.RouteFeedbackEvent(serial, timestamp, exchange, body.won, body.clicked, body.price)
        return await self._record_events(event)


def _parse_opportunity(bidder: Bidder, body: schemas.BidBody) -> tuple[Opportunity, Candidate | None]:
    """Return the opportunity and, if `body` has candidates, the winner of their internal auction."""
    value, campaign, winner = body.value, body.campaign, None
    if (value is None) == (body.candidates is None):
        raise InputError("exactly one of value and candidates is required")
    if value is None:
        winner = select_candidate(map(asdict, body.candidates or ()))
        value, campaign = (winner.ecpm, winner.campaign or campaign) if winner else (0.0, None)
    features = body.features or {}
    if body.exchange:
        features["exchange"] = body.exchange
    opportunity = Opportunity(
        value, body.floor or 0.0, format_category(body.placement), features, format_category(features.get("exchange")),
        None if campaign is None else str(campaign), body.timestamp, body.win_rate, body.auction,  # type: ignore[arg-type]
        current_bid=body.current_bid, expected_delay_seconds=body.exp or 0.0,
        ctr=body.ctr or (winner and winner.ctr) or 0.0,
    )  # fmt: skip
    limits = create_limits(body.min_bid, body.max_bid, body.max_shade)
    opportunity.limits = bidder.campaign_limits.resolve_limits(opportunity.campaign, limits)
    if body.pace is not None:
        opportunity.pace = body.pace
    if body.arm is not None:
        bidder.arm_assigner.validate_requested_arm(body.arm)
        opportunity.requested_arm = body.arm
    if body.auction_id is not None:
        opportunity.auction_id = format_auction_id(body.auction_id)
    return opportunity, winner


def _parse_offers(bidder: Bidder, body: schemas.RouteBody) -> list[Opportunity]:
    if body.offers and body.exchanges:
        raise InputError("set either offers or exchanges, not both")
    if not body.offers and (body.arm is not None or body.auction_id is not None):
        raise InputError("arm and auction_id require offers")
    items, offers = body.offers or [], list[Opportunity]()
    for exchange, offer in items.items() if isinstance(items, dict) else ((item.exchange, item) for item in items):
        if not exchange:
            raise InputError(f"each offer must have an exchange, but offers[{len(offers)}] has none")
        offer.exchange = exchange
        offer.auction_id = body.auction_id if offer.auction_id is None else offer.auction_id
        offers.append(_parse_opportunity(bidder, offer)[0])
        offers[-1].fee_fraction = offer.fee
    arms = {arm for arm in (body.arm, *(offer.requested_arm for offer in offers)) if arm is not None}
    if len(arms) > 1:
        raise InputError(f"the offers of one impression must have the same arm, got {', '.join(sorted(arms))}")
    for arm in arms:
        bidder.arm_assigner.validate_requested_arm(arm)
        for opportunity in offers:
            opportunity.requested_arm = arm
    return offers
