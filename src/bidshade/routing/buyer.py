"""The Buyer class, which chooses the exchange and the bid price jointly."""

from collections.abc import Mapping
from typing import NamedTuple

from bidshade.core.errors import InputError
from bidshade.core.validation import to_float
from bidshade.routing.choice import Choice
from bidshade.routing.paths import (
    Offer,
    build_path_features,
    choose_path,
    supports_path_selection,
    train_on_unshaded_path,
    validate_fee,
)
from bidshade.routing.router import Router, validate_reported_price
from bidshade.shading.bids import Bid
from bidshade.shading.inputs import FIRST_PRICE, is_shaded
from bidshade.shading.limits import NO_LIMITS, override_limits
from bidshade.shading.shader import Shader


class Purchase(NamedTuple):
    """The result of `Buyer.bid`. Pass it to `Buyer.observe` and `Buyer.click`.

    Attributes
    ----------
    exchange : str or None
        The exchange to bid on. None if the router's policy has stopped buying.
    price : float or None
        The CPM to bid. None means do not bid.
    choice : Choice
        The router's choice, which records what has been reported.
    bid : Bid or None
        The shader's bid. Its value is net of the fee and of any discount for click quality.
    value : float
        The offer's value as a CPM, before those deductions.
    fee : float
        The exchange's fee, as a fraction of the price.
    """

    exchange: str | None
    price: float | None
    choice: Choice
    bid: Bid | None
    value: float = 0.0
    fee: float = 0.0


class Buyer:
    """Chooses the exchange and the price for an impression that several exchanges offer.

    With the default policies, `auto` and `landscape`, it takes the offer with the highest expected gain among the
    exchanges whose click rate may be within the router's `alpha` of the best. With any other policy, the router
    chooses by its own rule and the shader then sets the price.

    Parameters
    ----------
    router : Router
        Learns each exchange's click rate. It must have every exchange that makes an offer.
    shader : Shader
        Learns the win curves and sets the price.
    auctions : mapping of str to str, optional
        The auction format by exchange, such as "second-price". The default format is "first-price".
    fees : mapping of str to float, optional
        The fee by exchange, as a fraction of the price, from 0 to 1. The default fee is 0.

    Attributes
    ----------
    router : Router
    shader : Shader
        Together they hold all that the buyer has learned, so save both.

    Raises
    ------
    InputError
        If `auctions` or `fees` has an unknown exchange or an invalid value.

    Examples
    --------
    >>> buyer = Buyer(Router(["adx1", "adx2"]), Shader(), {"adx2": "second-price"})
    >>> purchase = buyer.bid({"adx2": Offer(2.40, floor=0.30)})
    >>> purchase.exchange, purchase.price
    ('adx2', 2.4)
    >>> buyer.observe(purchase, won=True, paid=0.91)
    >>> buyer.router.totals()["adx2"].cpm
    0.91
    """

    def __init__(
        self,
        router: Router,
        shader: Shader,
        auctions: Mapping[str, str] | None = None,
        fees: Mapping[str, float] | None = None,
    ) -> None:
        self.router, self.shader = router, shader
        self.fees = {  # `get_exchange_index` rejects an unknown exchange
            name: validate_fee(fee) for name, fee in (fees or {}).items() if router.get_exchange_index(name) >= 0
        }
        self._uses_path_selection = supports_path_selection(router, shader)
        self.auctions = validate_auction_formats(auctions or {}, router.exchanges)

    def bid(
        self,
        offers: Mapping[str, Offer],
        min_bid: float | None = None,
        max_bid: float | None = None,
        max_shade: float | None = None,
    ) -> Purchase:
        """Choose one of the offers, and compute its bid. Only the first step of a cascade is used.

        Parameters
        ----------
        offers : mapping of str to Offer
            The offers of one impression, by exchange: at least 1, and with the default policies at most 64.
        min_bid, max_bid, max_shade : float, optional
            Limits on the price before fees, as in `Shader.bid`. They override those of the offers' campaigns.

        Returns
        -------
        Purchase
            The exchange and the price. An offer that gets no bid is recorded in the router as a lost bid.

        Raises
        ------
        InputError
            If the number of offers is out of range, an exchange is unknown, or an offer is invalid.
        """
        exchange: str | None
        max_bids = None
        if min_bid is not None or max_bid is not None or max_shade is not None:
            limits = override_limits(NO_LIMITS, min_bid, max_bid, max_shade)  # validates before the router changes
            max_bids = None if max_bid is None else dict.fromkeys(offers, limits.max_bid)
        if self._uses_path_selection:
            exchange, quality = choose_path(self.router, self.shader, offers, self.auctions, self.fees, None, max_bids)
            choice = Choice.create_unchecked((exchange,))
        else:
            choice, quality = self.router.choose(offers), 1.0
            exchange = choice.exchange
        if exchange is None:
            return Purchase(None, None, choice, None)
        if not isinstance(offer := offers[exchange], Offer):
            raise InputError(f"the offer of {exchange!r} must be an Offer, got {offer!r}")
        value, placement, floor, features, timestamp, campaign, fee, current_bid = offer
        value = value if type(value) is float else to_float(value, "value")
        fee = self.fees.get(exchange, 0.0) if fee is None else validate_fee(fee)
        bid = self.shader.bid(
            value * quality / (1 + fee), placement, floor, build_path_features(exchange, placement, features),
            timestamp, campaign, None, self.auctions.get(exchange, FIRST_PRICE), None, 1.0, current_bid, None,
            min_bid, max_bid, max_shade,
        )  # fmt: skip
        if bid.price is None:
            # Otherwise an exchange whose floors are always too high would stay untried, and be chosen indefinitely.
            self.router.observe(choice, won=False, value=value)
        # This takes a third of the time of Purchase(...).
        return tuple.__new__(Purchase, (exchange, bid.price, choice, bid, value, fee))

    def observe(
        self,
        purchase: Purchase,
        won: bool,
        paid: float | None = None,
        min_to_win: float | None = None,
        submitted_price: float | None = None,
    ) -> None:
        """Report the auction's result to the shader and the router. A purchase without a price is ignored.

        Parameters
        ----------
        purchase : Purchase
            The result of `bid`.
        won : bool
            Whether the bid won.
        paid : float, optional
            The CPM paid for a win, without the fee. In a first-price auction it defaults to the bid.
        min_to_win : float, optional
            The minimum CPM that would have won, if the exchange reports it.
        submitted_price : float, optional
            The CPM price that was sent, if the caller changed `purchase.price`. See `Shader.observe`.

        Raises
        ------
        InputError
            If a price is invalid, or `paid` is missing for a win in an auction that is not first-price.
        """
        if purchase.bid is None or purchase.price is None:
            return
        price = purchase.price
        if submitted_price is not None:
            price = validate_reported_price(submitted_price, "submitted_price")
        if won and paid is None:
            if purchase.exchange in self.auctions:
                raise InputError(f"a win on {purchase.exchange!r} needs `paid`: the auction is not first-price")
            paid = price
        # Validate first, so that an invalid price changes neither model. Update the shader before the router, so that
        # a win is charged even if its exchange was removed.
        paid = validate_reported_price(paid, "paid") if won else None
        shader, bid, is_new = self.shader, purchase.bid, not purchase.choice.reported
        shader.observe(bid, won, min_to_win, paid and min(paid, price), 1.0, submitted_price)
        if not price:  # the bid was not sent
            return
        self.router.observe(purchase.choice, price=paid and paid * (1 + purchase.fee), won=won, value=purchase.value)
        if self._uses_path_selection and is_new and not bid.context.shaded:
            train_on_unshaded_path(shader, bid.context, price, won, paid or 0.0, shader.outcome_count)

    def click(self, purchase: Purchase) -> None:
        """Report a click, at any time after the bid. A repeated report counts once.

        Parameters
        ----------
        purchase : Purchase
            The result of `bid`.

        Raises
        ------
        InputError
            If `purchase.price` is None, or its exchange was removed from the router.
        """
        if purchase.price is None:
            raise InputError("cannot report a click: purchase.price is None, so no bid was made")
        self.router.observe(purchase.choice, clicked=True)


def validate_auction_formats(auctions: Mapping[str, str], exchanges: tuple[str, ...]) -> dict[str, str]:
    """Validate `auctions`, and return its entries that are not first-price."""
    for name in auctions:
        if name not in exchanges:
            raise InputError(f"auctions has the unknown exchange {name!r}; expected one of {', '.join(exchanges)}")
    return {name: auction for name, auction in auctions.items() if not is_shaded(auction)}
