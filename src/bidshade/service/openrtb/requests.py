"""The fields of OpenRTB 2.5 and 2.6 that determine a price. No user id or device id is read.

Class docstrings are published in /openapi.json.
"""

import math
import re
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

MAX_IMPRESSIONS, MAX_BIDS = 100, 500
_MAX_CATEGORY_LENGTH, _MAX_QUANTITY = 256, 1e9
_HOST_PATTERN = re.compile(r"(?:[a-z]*:?//)?(?:[^/?#@]*@)?(?:www\.)?([^/?#:]*)")
# Default seconds from an auction to billing, by format, based on OpenRTB 2.6, section 7.2.
_DOOH_DELAY_SECONDS, _VIDEO_DELAY_SECONDS = 3_600.0, 1_800.0
_APP_NATIVE_DELAY_SECONDS, _APP_BANNER_DELAY_SECONDS = 600.0, 300.0
Id = str | int
EmptyArray = tuple[()]  # some encoders write an empty object as []

# Exchanges vary in how they encode the fields typed Any. An invalid value affects only its own bid, not the request.


class DurationFloor(Struct, gc=False):
    """An OpenRTB DurFloors object: the floor for ads within a range of durations."""

    mindur: Any = None
    maxdur: Any = None
    bidfloor: Any = None


class Timed(Struct, gc=False):
    """An OpenRTB Video or Audio object. A Deal has the same duration-based floors."""

    mincpmpersec: Any = None
    durfloors: list[DurationFloor] | None = None
    poddur: Any = None
    maxseq: Any = None
    w: Any = None
    h: Any = None


class Deal(Timed):
    """An OpenRTB Deal object."""

    id: Id | None = None
    at: Any = None
    bidfloor: Any = None
    bidfloorcur: Any = None
    guar: Any = None


class PrivateMarketplace(Struct, gc=False):
    """An OpenRTB Pmp object."""

    private_auction: Any = None
    deals: list[Deal] | None = None


class Impression(Struct, gc=False):
    """An OpenRTB Imp object."""

    id: Id
    tagid: Any = None
    bidfloor: Any = None
    bidfloorcur: Any = None
    banner: Any = None
    native: Any = None
    video: Timed | EmptyArray | None = None
    audio: Timed | EmptyArray | None = None
    pmp: PrivateMarketplace | EmptyArray | None = None
    qty: Any = None
    exp: Any = None
    instl: Any = None
    rwdd: Any = None
    ext: Any = None


class Publication(Struct, gc=False):
    """An OpenRTB Site, App or Dooh object."""

    domain: Any = None
    bundle: Any = None
    page: Any = None


class Geo(Struct, gc=False):
    """An OpenRTB Geo object. Only the country is read."""

    country: Any = None


class Device(Struct, gc=False):
    """An OpenRTB Device object. No identifier is read."""

    geo: Geo | EmptyArray | None = None
    devicetype: Any = None
    ext: Any = None


class BidRequest(Struct, gc=False):
    """An OpenRTB 2.5 or 2.6 BidRequest. Fields that are not listed are ignored."""

    id: Id
    imp: Annotated[list[Impression], Meta(min_length=1, max_length=MAX_IMPRESSIONS)]
    at: Any = None
    test: Any = None
    cur: Any = None
    site: Publication | EmptyArray | None = None
    app: Publication | EmptyArray | None = None
    dooh: Publication | EmptyArray | None = None
    device: Device | EmptyArray | None = None
    ext: Any = None


class ResponseBid(Struct, gc=False):
    """An OpenRTB Bid object."""

    impid: Id | None = None
    price: Any = None
    dealid: Id | None = None
    cid: Id | None = None
    dur: Any = None
    mtype: Any = None
    exp: Any = None
    w: Any = None
    h: Any = None
    nurl: Any = None
    burl: Any = None
    lurl: Any = None
    ext: Any = None


class SeatBid(Struct, gc=False):
    bid: list[ResponseBid] | None = None
    group: Any = None


class BidResponse(Struct, gc=False):
    id: Id | None = None
    seatbid: list[SeatBid] | None = None
    cur: Any = None


class Envelope(Struct, gc=False):
    """The exchange's BidRequest, the buyer's BidResponse to shade, the name of the exchange, and the caller's arm."""

    request: BidRequest
    response: Raw = msgspec.field(default_factory=lambda: Raw(b"null"))
    exchange: Annotated[str, Meta(max_length=_MAX_CATEGORY_LENGTH)] | None = None
    arm: Annotated[str, Meta(max_length=_MAX_CATEGORY_LENGTH)] | None = None


class PassThroughError(Exception):
    """A bid cannot be shaded and keeps its price. The message is the reason code that is reported for it."""


def parse_number(field: Any, reason: str = "") -> float:
    """Parse a finite number >= 0, or its text. Return 0 if it is absent; raise PassThroughError(reason) if invalid."""
    try:
        number = 0.0 if field is None or field == "" else float(field)
    except (TypeError, ValueError, OverflowError):
        raise PassThroughError(reason) from None
    if not 0 <= number < math.inf:
        raise PassThroughError(reason)
    return number


def convert_price(price: float, rate: float) -> float:
    """Return `price * rate` to 14 significant digits, so that rounding error cannot move it across a tick."""
    return price if rate == 1 else float(f"{price * rate:.14g}")


def is_flag_set(flag: Any) -> bool:
    return flag not in (None, 0, "0", "", "false")


def parse_currency(field: Any) -> str:
    return str(field).strip().upper() if field else "USD"


def get_member(table: Any, name: str) -> Any:
    """Return `table[name]`, or None if `table` is not a JSON object or has no such member."""
    return table.get(name) if isinstance(table, dict) else None


def format_auction_id(id: Id) -> str | None:
    """Return the caller's id as text of at most _MAX_CATEGORY_LENGTH characters, or None if it is empty."""
    return parse_category(id) or None


def parse_category(field: Any) -> str:
    """Return a string or an integer as a truncated category, and anything else as the empty string."""
    if type(field) is str:
        return field[:_MAX_CATEGORY_LENGTH].replace("\0", " ")
    return str(field)[:_MAX_CATEGORY_LENGTH] if type(field) is int else ""


@lru_cache(maxsize=4_096)
def normalize_host(address: str) -> str:
    """Return the host of a domain or a URL, in lower case and without "www."."""
    return _HOST_PATTERN.match(address.strip().lower())[1].rstrip(".")  # type: ignore[index]


def get_quantity(request: BidRequest, impression: Impression) -> float:
    """Return the number of impressions that a win is billed for, which may exceed 1 on out-of-home screens."""
    multiplier = impression.qty and get_member(impression.qty, "multiplier")
    if not multiplier and request.device and request.device.ext:
        multiplier = get_member(get_member(request.device.ext, "dooh"), "impmultiply")
    quantity = (multiplier and parse_number(multiplier, "bad_quantity")) or 1.0
    if quantity > _MAX_QUANTITY:
        raise PassThroughError("bad_quantity")
    return quantity


def parse_number_or_zero(field: Any) -> float:
    try:
        return parse_number(field)
    except PassThroughError:
        return 0.0


def get_declared_delay_seconds(impression: Impression, bid: ResponseBid) -> float:
    """Return the longer of the exchange's and the bidder's `exp`, in seconds, or 0 if neither is set."""
    if not (impression.exp or bid.exp):
        return 0.0
    return max(parse_number_or_zero(impression.exp), parse_number_or_zero(bid.exp))


def get_default_delay_seconds(request: BidRequest, impression: Impression) -> float:
    """Return the default seconds from the auction to billing for the impression's format; 0 for web display."""
    if request.dooh or (request.device and get_member(request.device.ext, "dooh")):
        return _DOOH_DELAY_SECONDS
    is_full_screen = request.app and (is_flag_set(impression.instl) or is_flag_set(impression.rwdd))
    if impression.video or impression.audio or is_full_screen:
        return _VIDEO_DELAY_SECONDS
    if request.app:
        return _APP_BANNER_DELAY_SECONDS if impression.native is None else _APP_NATIVE_DELAY_SECONDS
    return 0.0


def get_pod_capacity(impression: Impression) -> tuple[float, float]:
    """Return the maximum count and total seconds of the ads that can win this impression together."""
    media = impression.video or impression.audio
    if not media:
        return 1.0, math.inf
    ad_count, seconds = parse_number_or_zero(media.maxseq), parse_number_or_zero(media.poddur)
    return ad_count or (math.inf if seconds else 1.0), seconds or math.inf


def find_deal(impression: Impression, bid: ResponseBid) -> Deal | None:
    """Return the bid's deal, or None in the open auction. Raise PassThroughError if the impression allows neither."""
    marketplace = impression.pmp or PrivateMarketplace()
    if bid.dealid in (None, ""):
        if is_flag_set(marketplace.private_auction):
            raise PassThroughError("private_auction")
        return None
    for deal in marketplace.deals or ():
        if str(deal.id) == str(bid.dealid):
            return deal
    raise PassThroughError("unknown_deal")


def is_guaranteed(impression: Impression, bid: ResponseBid) -> bool:
    """Return whether the bid names a deal with `guar`, even if it passes through for another reason."""
    try:
        deal = find_deal(impression, bid)
    except PassThroughError:
        return False
    return bool(deal and is_flag_set(deal.guar))


def validate_first_price(request: BidRequest, deal: Deal | None, default_auction: str) -> None:
    """Raise PassThroughError unless the auction is first-price. The deal's `at` overrides the request's."""
    if deal and is_flag_set(deal.guar):
        raise PassThroughError("guaranteed_deal")
    declared_type = parse_number(deal and deal.at, "auction_type") or parse_number(request.at, "auction_type")
    auction_type = declared_type or (1 if default_auction == "first-price" else 2)
    if auction_type != 1:
        raise PassThroughError({2.0: "second_price", 3.0: "fixed_price"}.get(auction_type, "auction_type"))


def resolve_floor(impression: Impression, bid: ResponseBid, deal: Deal | None) -> tuple[float, str]:
    """Return the first floor that is set, and its currency: the deal's, the video's or audio's, the impression's."""
    if deal:
        floor = _compute_duration_floor(deal, bid)
        if floor is None and deal.bidfloor is not None:
            floor = parse_number(deal.bidfloor, "bad_floor")
        if floor is not None:
            return floor, parse_currency(deal.bidfloorcur)
    if not (impression.video or impression.audio):
        return parse_number(impression.bidfloor, "bad_floor"), parse_currency(impression.bidfloorcur)
    markup_type = parse_number(bid.mtype, "bad_floor")
    # `mtype` is 2 for video and 3 for audio.
    media_by_type = {0: (impression.video, impression.audio), 2: (impression.video,), 3: (impression.audio,)}
    floors = [_compute_duration_floor(media, bid) for media in media_by_type.get(markup_type, ()) if media]  # type: ignore[call-overload]
    is_mixed = impression.banner is not None or impression.native is not None
    # Without `mtype` the bid may be for any of the impression's formats, so it must clear them all.
    if not floors or None in floors or (not markup_type and is_mixed):
        floors.append(parse_number(impression.bidfloor, "bad_floor"))
    return max(floor for floor in floors if floor is not None), parse_currency(impression.bidfloorcur)


def _compute_duration_floor(media: Timed, bid: ResponseBid) -> float | None:
    """Return the floor for the bid's duration from `mincpmpersec` and `durfloors`, or None if neither applies."""
    per_second = parse_number(media.mincpmpersec, "bad_floor")
    if not per_second and not media.durfloors:
        return None
    seconds = parse_number(bid.dur, "unknown_duration")
    if not seconds:
        raise PassThroughError("unknown_duration")
    floors = [convert_price(per_second, seconds)] if per_second else []
    for span in media.durfloors or ():
        if parse_number(span.mindur, "bad_floor") <= seconds <= (parse_number(span.maxdur, "bad_floor") or math.inf):
            floors.append(parse_number(span.bidfloor, "bad_floor"))
    return max(floors, default=None)  # if ranges overlap, only the highest floor is safe


def extract_features(
    request: BidRequest, impression: Impression, bid: ResponseBid, exchange: str
) -> tuple[str, dict[str, str]]:
    """Return the placement and the categorical features."""
    publication, device = request.site or request.app or request.dooh, request.device
    domain = parse_category(request.app.bundle) if request.app and request.app is publication else ""
    if publication and not domain:
        domain = normalize_host(parse_category(publication.domain)) or normalize_host(parse_category(publication.page))
    placement = impression.ext and parse_category(get_member(impression.ext, "gpid"))
    if not placement:
        tag = parse_category(impression.tagid)
        placement = f"{domain}/{tag}" if domain and tag else domain or tag
    width, height, banner = bid.w, bid.h, impression.banner
    if not (width and height) and type(banner) is dict:
        width, height = banner.get("w"), banner.get("h")
    if not (width and height) and impression.video:
        width, height = impression.video.w, impression.video.h
    features = {
        "exchange": exchange,
        "domain": domain,
        "size": parse_category(f"{width}x{height}") if width and height else "",
    }
    if device:
        features["country"] = parse_category(device.geo and device.geo.country)
        features["device_type"] = parse_category(device.devicetype)
    if bid.dur:
        features["duration"] = parse_category(bid.dur)
    return placement, features
