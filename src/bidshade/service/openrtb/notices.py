"""Parsing and validation of win, loss and billing notices into journal events."""

import base64
import hmac
import math
import re
from collections.abc import Mapping

from bidshade.core.errors import InputError
from bidshade.core.prices import create_price_error, is_valid_price
from bidshade.logs.options import PRICE_UNITS
from bidshade.service.bidding.bidder import Bidder
from bidshade.service.config import ExchangeConfig
from bidshade.service.errors import HttpError
from bidshade.service.ids import extract_delay_class
from bidshade.service.learning.actions import ACTION_TTL_SECONDS
from bidshade.service.storage.identity import CURRENCIES
from bidshade.service.storage.records import (
    AUDITED,
    BILLED,
    EXPIRED,
    FILTERED,
    INCONCLUSIVE,
    LOST_IN_MEDIATION,
    NOT_SENT,
    OUTBID,
    WIN,
    NoticeEvent,
    unpack_payload,
)

_PRICE_LOSS_CODES = {"100", "101", "102"}  # OpenRTB loss codes: below the floor, below the deal's floor, outbid
_GOOGLE_STATUS_KINDS = {1: WIN, 79: OUTBID, 80: OUTBID, 83: INCONCLUSIVE}  # by `creative_status_code`
_GOOGLE_WIN_STATUSES = (1, 83)  # the bid won Google's auction, but may still lose in mediation
_match_unexpanded_macro = re.compile(r"|UNKNOWN|null|\$?\{.*\}|%24%7B.*|%.*%", re.IGNORECASE | re.DOTALL).fullmatch
_NUMBER_PATTERN = re.compile(r"(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_ENCRYPTED_PRICE_PATTERN = re.compile(r"([A-Za-z0-9_-]{38})(==|\.\.)?")  # 28 bytes in Base64, optionally padded
# A price that differs from the bid by more than this factor is assumed to be in the wrong unit.
_UNIT_ERROR_RATIO = 500
_FLOAT32_TOLERANCE_FACTOR = 1 + 1e-6  # a bid id stores prices as float32
_ROUNDING_TOLERANCE_FACTOR = 1 - 1e-9  # so that division error does not round a whole number of ticks up
_SUBMITTED_TICK_DECIMALS = 3  # the precision at which the ledger reads a price


def create_expired_error(ttl_seconds: float) -> HttpError:
    return HttpError(410, f"the id has expired: it is older than its horizon of {ttl_seconds:.0f} seconds")


class NoticeParser:
    """Builds the notice events of one bid id, and counts rejected ids and fields in the outbox's counters.

    Raises HttpError with status 404 for an unknown id, and 410 for an expired one.
    """

    def __init__(self, bidder: Bidder, id: str) -> None:
        self._bidder, self._settings, self._counts = bidder, bidder.settings, bidder.outbox.counters
        packed = bidder.cipher.decrypt_id(id)
        if packed is None:
            if _match_unexpanded_macro(id):
                self._counts["notice:unfilled_id"] += 1
                raise HttpError(404, "the id is empty or an unexpanded macro")
            self._counts["notice:unknown_id"] += 1
            raise HttpError(404, "the id was not issued by this service")
        self._packed_payload, self._payload = packed, unpack_payload(packed)
        self._submitted_ticks, self._is_submitted_authenticated = 0.0, False  # as in NoticeEvent

    @property
    def _exchange_config(self) -> ExchangeConfig:
        return self._settings.get_exchange_config(self._payload.exchange_id)

    @property
    def _tick_in_notice_currency(self) -> float:
        """One tick as CPM in the notice's currency, or NaN if that currency has no rate."""
        settings = self._settings
        bid_currency = settings.name_registry.names_by_id[CURRENCIES].get(self._payload.currency_id)
        currency = self._exchange_config.notice_currency or bid_currency or settings.config.currency
        return (settings.config.get_currency_rate(currency) or math.nan) * settings.tick

    def parse_query(self, kind: int, query: Mapping[str, str]) -> NoticeEvent:
        """Parse the query of a notice URL. The `loss` code, or a value of AUDIT, overrides `kind`."""
        price, min_to_win, code = (query.get(name, "").strip() for name in ("price", "min_to_win", "loss"))
        if "AUDIT" in (price, min_to_win, code):
            self._counts["notice:audit"] += 1
            return self._create_notice(AUDITED, None, False, None)
        if kind == OUTBID and not _match_unexpanded_macro(code):
            kind = WIN if code == "0" else OUTBID if code in _PRICE_LOSS_CODES else FILTERED
        if kind == OUTBID and self._exchange_config.loss_price_is_min_to_win and _match_unexpanded_macro(min_to_win):
            min_to_win = price
        is_win = kind in (WIN, BILLED)
        if "submitted_price" in query:
            self._parse_submitted_parameter(query["submitted_price"].strip())
        paid, is_authenticated = self._parse_price_ticks(price, True) if is_win else (None, False)
        notice = self._create_notice(kind, paid, is_authenticated, self._parse_price_ticks(min_to_win, False)[0])
        if is_win and not _match_unexpanded_macro(multiplier := query.get("multiplier", "").strip()):
            if 0 < (quantity := _parse_decimal(multiplier)) <= self._payload.quantity * _FLOAT32_TOLERANCE_FACTOR:
                notice.quantity = quantity
            else:
                self._counts["notice:refused_multiplier"] += 1
        return notice

    def _parse_submitted_parameter(self, text: str) -> None:
        """Parse a notice URL's `submitted_price`, which the buyer writes as CPM in the currency of its bid.

        Unless the exchange has `trusted_prices`, anyone who sees the URL can change it. It is then accepted only from
        the bid to the value, so that it cannot lower a charge or exhaust a budget.
        """
        if _match_unexpanded_macro(text):
            return
        settings, payload, is_trusted = self._settings, self._payload, bool(self._exchange_config.trusted_prices)
        currency = settings.name_registry.names_by_id[CURRENCIES].get(payload.currency_id, settings.config.currency)
        ticks = _parse_decimal(text) / (settings.config.get_currency_rate(currency) or math.nan) / settings.tick
        low, high = payload.price_ticks, max(payload.price_ticks, payload.value_ticks)
        if is_trusted:
            low, high = payload.price_ticks / _UNIT_ERROR_RATIO, payload.price_ticks * _UNIT_ERROR_RATIO
        if low / _FLOAT32_TOLERANCE_FACTOR <= ticks <= high * _FLOAT32_TOLERANCE_FACTOR:
            self._set_submitted_ticks(ticks, is_trusted)
        else:
            self._counts["notice:refused_submitted_price"] += 1

    def _set_submitted_ticks(self, ticks: float, is_authenticated: bool) -> None:
        bid = self._payload.price_ticks
        is_unchanged = bid / _FLOAT32_TOLERANCE_FACTOR <= ticks <= bid * _FLOAT32_TOLERANCE_FACTOR
        rounded_ticks = max(round(ticks, _SUBMITTED_TICK_DECIMALS), 10.0**-_SUBMITTED_TICK_DECIMALS)
        self._submitted_ticks = bid if is_unchanged else rounded_ticks
        self._is_submitted_authenticated = is_authenticated

    def parse_feedback(
        self, won: bool, price: float | None, min_to_win: float | None, submitted_price: float | None = None
    ) -> NoticeEvent:
        """Parse the buyer's own report. Its prices are CPM in the service's currency, and count as authenticated."""
        tick = self._settings.tick
        if submitted_price == 0:
            if won:
                raise InputError("submitted_price must be above 0 for a win, got 0")
            self._submitted_ticks, self._is_submitted_authenticated = NOT_SENT, True
            return self._create_notice(FILTERED, None, False, None)
        if submitted_price is not None:
            if not is_valid_price(self._settings.exact_tick, submitted_price):
                raise create_price_error("submitted_price", submitted_price, self._settings.exact_tick)
            self._set_submitted_ticks(submitted_price / tick, True)
        paid = price / tick if won and price is not None else None
        return self._create_notice(
            WIN if won else OUTBID, paid, True, min_to_win and min_to_win / tick, may_be_unserved=True
        )

    def create_action_notice(self, kind: int) -> NoticeEvent:
        """Return the event for a click or a conversion."""
        if self._bidder.clock.is_older_than(self._payload.timestamp, ACTION_TTL_SECONDS):
            raise create_expired_error(ACTION_TTL_SECONDS)
        return NoticeEvent(self._packed_payload, kind)

    def parse_google_feedback(self, status: int | None, min_to_win: float | None, mediation_cpm: float) -> NoticeEvent:
        """Parse Google's `bid_feedback`. A bid must also beat `mediation_cpm`, a sample from the publisher's chain."""
        kind = INCONCLUSIVE if status is None else _GOOGLE_STATUS_KINDS.get(status, FILTERED)
        tick = self._tick_in_notice_currency
        is_below_mediation = mediation_cpm / tick > self._payload.price_ticks * _FLOAT32_TOLERANCE_FACTOR
        if is_below_mediation and status in _GOOGLE_WIN_STATUSES:
            kind = LOST_IN_MEDIATION
        if (min_to_win is None and kind != LOST_IN_MEDIATION) or math.isnan(tick):
            return self._create_notice(kind, None, False, None)
        return self._create_notice(kind, None, False, max(min_to_win or 0.0, mediation_cpm) / tick)

    def _parse_price_ticks(self, text: str, is_price_paid: bool) -> tuple[float | None, bool]:
        """Return the price in ticks (None if absent, NaN if invalid), and whether it is authenticated.

        If the exchange has encryption keys, a price paid must be encrypted, and a minimum to win may be.
        """
        if _match_unexpanded_macro(text):
            return None, False
        exchange = self._exchange_config
        is_encrypted = bool(exchange.encryption_key) and (is_price_paid or not _NUMBER_PATTERN.fullmatch(text))
        cpm = decrypt_price(text, exchange) if is_encrypted else _parse_decimal(text) / PRICE_UNITS[exchange.price_unit]
        return cpm / self._tick_in_notice_currency, is_encrypted or bool(exchange.trusted_prices)

    def _create_notice(
        self,
        kind: int,
        paid: float | None,
        is_authenticated: bool,
        min_to_win: float | None,
        may_be_unserved: bool = False,
    ) -> NoticeEvent:
        """Return the event, without any price that is inconsistent with the bid. Prices are in ticks.

        If `may_be_unserved`, a loss may have a `min_to_win` below the bid: it won the auction but was not served.
        """
        payload = self._payload
        ttl_seconds = self._settings.notice_ttl_seconds[extract_delay_class(payload.serial_and_currency)]
        if self._bidder.is_expired(payload.serial, payload.timestamp, ttl_seconds):
            if kind <= BILLED:  # a late win lengthens the TTL of later bids on this exchange
                self._bidder.outbox.events.append(NoticeEvent(self._packed_payload, EXPIRED))
            raise create_expired_error(ttl_seconds)
        submission = self._submitted_ticks, self._is_submitted_authenticated
        if paid is None and min_to_win is None:
            return NoticeEvent(self._packed_payload, kind, 0.0, False, 0.0, 0.0, *submission)
        bid = self._submitted_ticks or payload.price_ticks
        max_paid = bid * _FLOAT32_TOLERANCE_FACTOR + bool(self._submitted_ticks) * 10.0**-_SUBMITTED_TICK_DECIMALS
        if paid is not None:
            # An encrypted price, or one that the buyer reports, has a known unit.
            is_unit_known = is_authenticated and not self._exchange_config.trusted_prices
            if not (0 < paid <= max_paid and (is_unit_known or paid * _UNIT_ERROR_RATIO > bid)):
                self._counts["notice:refused_price"] += 1
                paid, min_to_win = None, min_to_win and math.nan  # both are in the same unit, so reject both
        min_ticks = 0
        if min_to_win is not None and kind in (WIN, BILLED, OUTBID, LOST_IN_MEDIATION):
            low = 0 if kind <= BILLED or may_be_unserved else bid / _FLOAT32_TOLERANCE_FACTOR
            high = max_paid if kind <= BILLED else bid * _UNIT_ERROR_RATIO
            if low <= min_to_win <= high:
                min_ticks = max(1, math.ceil(min_to_win * _ROUNDING_TOLERANCE_FACTOR))
            else:
                self._counts["notice:refused_min_to_win"] += 1
        price_ticks = min(round(paid or 0.0, ndigits=6), bid)
        is_authenticated &= paid is not None
        return NoticeEvent(self._packed_payload, kind, price_ticks, is_authenticated, min_ticks, 0.0, *submission)


def _parse_decimal(text: str) -> float:
    """Return the unsigned decimal number in `text`, or NaN."""
    return float(text) if _NUMBER_PATTERN.fullmatch(text) else math.nan


def decrypt_price(text: str, exchange: ExchangeConfig) -> float:
    """Decrypt Google's price in micros per impression, and return it as CPM. Return NaN if the signature is invalid."""
    if not (match := _ENCRYPTED_PRICE_PATTERN.fullmatch(text)):
        return math.nan
    encryption_key, integrity_key = exchange.decode_price_keys()
    message = base64.urlsafe_b64decode(match[1] + "==")
    nonce, ciphertext, signature = message[:16], message[16:24], message[24:]
    micros = int.from_bytes(ciphertext) ^ int.from_bytes(hmac.digest(encryption_key, nonce, "sha1")[:8])
    expected = hmac.digest(integrity_key, micros.to_bytes(8) + nonce, "sha1")[:4]
    return micros / 1000 if hmac.compare_digest(expected, signature) else math.nan
