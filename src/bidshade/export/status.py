"""The status codes of the native library, in the order of `bidshade_status` in bidshade.h."""

from enum import IntEnum, auto

from bidshade.core.saved import FORMAT_VERSION


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = auto()
    IO_ERROR = auto()
    NOT_A_SNAPSHOT = auto()
    UNSUPPORTED_VERSION = auto()
    TRUNCATED_SNAPSHOT = auto()
    CORRUPT_SNAPSHOT = auto()
    UNKNOWN_POLICY = auto()
    INVALID_VALUE = auto()
    INVALID_FLOOR = auto()
    INVALID_CURRENT_BID = auto()
    INVALID_TIMESTAMP = auto()
    INVALID_PACE = auto()
    INVALID_LIMITS = auto()
    INVALID_WIN_RATE = auto()
    INVALID_GOAL = auto()
    INVALID_AUCTION = auto()
    INVALID_PLACEMENT = auto()
    INVALID_CAMPAIGN = auto()
    INVALID_FEATURES = auto()
    INVALID_PRICE = auto()
    NO_WIN_CURVE = auto()
    INTERNAL_ERROR = auto()


STATUS_MESSAGES = {
    Status.OK: "success",
    Status.INVALID_ARGUMENT: "a pointer is null, the model is closed or the workspace is not initialized",
    Status.IO_ERROR: "the snapshot file cannot be opened or read",
    Status.NOT_A_SNAPSHOT: "the file is not a snapshot; create one with `bidshade export`",
    Status.UNSUPPORTED_VERSION: f"the snapshot's format version is not {FORMAT_VERSION}; upgrade the reader",
    Status.TRUNCATED_SNAPSHOT: "the snapshot is truncated: it is shorter than its header states",
    Status.CORRUPT_SNAPSHOT: "the snapshot is corrupt: its checksum or structure is invalid",
    Status.UNKNOWN_POLICY: "the snapshot's policy is unknown, or has a different state layout",
    Status.INVALID_VALUE: "value must be a price from 0 to 10^12 ticks",
    Status.INVALID_FLOOR: "floor must be a price from 0 to 10^12 ticks",
    Status.INVALID_CURRENT_BID: "current_bid must be a price from 0 to 10^12 ticks",
    Status.INVALID_TIMESTAMP: "timestamp must be seconds since 1970, from 0 to 10^11",
    Status.INVALID_PACE: "pace must be from 0 to 64",
    Status.INVALID_LIMITS: "min_bid and max_bid must be finite with 0 <= min_bid <= max_bid, and max_shade from 0 to 1",
    Status.INVALID_WIN_RATE: "win_rate must be above 0 and at most 1, and the policy must support it",
    Status.INVALID_GOAL: "goal must be a known goal that the policy supports, with goal_target in its range",
    Status.INVALID_AUCTION: "auction must be first-price, second-price or fixed-price",
    Status.INVALID_PLACEMENT: "placement must be a string of at most 1 MiB",
    Status.INVALID_CAMPAIGN: "campaign must be valid UTF-8 of at most 1024 bytes",
    Status.INVALID_FEATURES: "features must be at most 32 pairs of strings of at most 1 MiB, with distinct names",
    Status.INVALID_PRICE: "price must be from 0 to 10^12 ticks",
    Status.NO_WIN_CURVE: "the snapshot's policy does not model the win probability",
    Status.INTERNAL_ERROR: "internal error in libbidshade",
}
