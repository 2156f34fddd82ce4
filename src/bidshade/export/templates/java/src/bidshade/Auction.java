package bidshade;

/** An auction type. Only first-price bids are shaded; the others get the current bid or, without it, the value. */
public enum Auction {
    // In the order of bidshade_auction.
    FIRST_PRICE,
    SECOND_PRICE,
    FIXED_PRICE
}
