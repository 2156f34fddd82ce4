package bidshade;

/** A status code of the native library. The order is that of {@code bidshade_status} in bidshade.h. */
public enum Status {
    OK,
    INVALID_ARGUMENT,
    IO_ERROR,
    NOT_A_SNAPSHOT,
    UNSUPPORTED_VERSION,
    TRUNCATED_SNAPSHOT,
    CORRUPT_SNAPSHOT,
    UNKNOWN_POLICY,
    INVALID_VALUE,
    INVALID_FLOOR,
    INVALID_CURRENT_BID,
    INVALID_TIMESTAMP,
    INVALID_PACE,
    INVALID_LIMITS,
    INVALID_WIN_RATE,
    INVALID_GOAL,
    INVALID_AUCTION,
    INVALID_PLACEMENT,
    INVALID_CAMPAIGN,
    INVALID_FEATURES,
    INVALID_PRICE,
    NO_WIN_CURVE,
    INTERNAL_ERROR;

    private static final Status[] VALUES = values();

    /** Returns the library's description of this status. */
    public String getMessage() {
        return Library.bidshade_get_status_message(ordinal());
    }

    static Status fromCode(int code) {
        return code >= 0 && code < VALUES.length ? VALUES[code] : INTERNAL_ERROR;
    }
}
