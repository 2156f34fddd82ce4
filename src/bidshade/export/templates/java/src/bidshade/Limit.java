package bidshade;

/** What determined a price or prevented a bid, if not the policy alone. */
public enum Limit {
    // In the order of bidshade_limit.
    NONE,
    FLOOR,
    VALUE,
    MIN_BID,
    MAX_BID,
    MAX_SHADE,
    PACE
}
