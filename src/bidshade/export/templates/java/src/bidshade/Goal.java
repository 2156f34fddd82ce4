package bidshade;

/** The objective of a bid. */
public enum Goal {
    // In the order of bidshade_goal.
    /** The campaign's goal in the snapshot, or else the policy's objective. */
    DEFAULT,
    /** Maximizes value minus spend. */
    SURPLUS,
    /** Its target is a fraction, above 0 and at most 1. */
    KEEP_WINS,
    /** Its target is a fraction, above 0 and at most 1. */
    KEEP_VALUE,
    /** Its target is value / spend, above 0 and at most 1000. */
    ROAS,
    /** Maximizes the value bought. */
    VALUE
}
