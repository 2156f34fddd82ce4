/* The C interface of libbidshade, which prices first-price auctions from a model snapshot.
 *
 * Prices are CPM. The library has no global state, and only bidshade_open acquires memory. Any number of threads may
 * share a model, each with its own workspace. Functions that return int return a bidshade_status.
 */
#ifndef BIDSHADE_H
#define BIDSHADE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BIDSHADE_FORMAT_VERSION 3
#define BIDSHADE_MAX_FEATURES 32
#define BIDSHADE_MAX_CAMPAIGN_BYTES 1024
#define BIDSHADE_MAX_STRING_BYTES 1048576

typedef enum {
    BIDSHADE_OK = 0,
    BIDSHADE_INVALID_ARGUMENT = 1, /* a null pointer, a closed model or an uninitialized workspace */
    BIDSHADE_IO_ERROR = 2,         /* errno has the cause */
    BIDSHADE_NOT_A_SNAPSHOT = 3,
    BIDSHADE_UNSUPPORTED_VERSION = 4,
    BIDSHADE_TRUNCATED_SNAPSHOT = 5,
    BIDSHADE_CORRUPT_SNAPSHOT = 6,
    BIDSHADE_UNKNOWN_POLICY = 7,
    BIDSHADE_INVALID_VALUE = 8,
    BIDSHADE_INVALID_FLOOR = 9,
    BIDSHADE_INVALID_CURRENT_BID = 10,
    BIDSHADE_INVALID_TIMESTAMP = 11,
    BIDSHADE_INVALID_PACE = 12,
    BIDSHADE_INVALID_LIMITS = 13,
    BIDSHADE_INVALID_WIN_RATE = 14,
    BIDSHADE_INVALID_GOAL = 15,
    BIDSHADE_INVALID_AUCTION = 16,
    BIDSHADE_INVALID_PLACEMENT = 17,
    BIDSHADE_INVALID_CAMPAIGN = 18,
    BIDSHADE_INVALID_FEATURES = 19,
    BIDSHADE_INVALID_PRICE = 20,
    BIDSHADE_NO_WIN_CURVE = 21,
    BIDSHADE_INTERNAL_ERROR = 22
} bidshade_status;

typedef enum {
    BIDSHADE_GOAL_DEFAULT = 0, /* the campaign's goal in the snapshot, or else the policy's objective */
    BIDSHADE_GOAL_SURPLUS = 1,
    BIDSHADE_GOAL_KEEP_WINS = 2,  /* goal_target is a fraction, above 0 and at most 1 */
    BIDSHADE_GOAL_KEEP_VALUE = 3, /* the same */
    BIDSHADE_GOAL_ROAS = 4,       /* goal_target is value / spend, above 0 and at most 1000 */
    BIDSHADE_GOAL_VALUE = 5
} bidshade_goal;

/* Only first-price bids are shaded. The other types get current_bid or, without it, the value. */
typedef enum { BIDSHADE_FIRST_PRICE = 0, BIDSHADE_SECOND_PRICE = 1, BIDSHADE_FIXED_PRICE = 2 } bidshade_auction;

/* What determined a price or prevented a bid, if not the policy alone. */
typedef enum {
    BIDSHADE_LIMIT_NONE = 0,
    BIDSHADE_LIMIT_FLOOR = 1,
    BIDSHADE_LIMIT_VALUE = 2,
    BIDSHADE_LIMIT_MIN_BID = 3,
    BIDSHADE_LIMIT_MAX_BID = 4,
    BIDSHADE_LIMIT_MAX_SHADE = 5,
    BIDSHADE_LIMIT_PACE = 6
} bidshade_limit;

/* UTF-8 that needs no terminator. A length of 0 means absent. */
typedef struct {
    const char *data;
    size_t length;
} bidshade_string;

/* Write a numeric value as the shortest decimal that parses back to it, with no exponent: "7", "0.25". */
typedef struct {
    bidshade_string name;
    bidshade_string value;
} bidshade_feature;

/* One auction. Start from bidshade_init_request, which sets every field but `value` to its default. */
typedef struct {
    double value;       /* the most that the impression is worth, from 0 to 10^12 ticks */
    double floor;       /* default 0 */
    double current_bid; /* the bid without bidshade; 0 if there would be none; default NaN (unknown) */
    double timestamp;   /* seconds since 1970; default NaN (unknown) */
    double pace;        /* a multiplier on the value, from 0 to 64; default 1 */
    double min_bid;     /* this and the next two: default NaN, for the campaign's limit in the snapshot, or none */
    double max_bid;
    double max_shade;   /* the largest fraction to take off current_bid, or else off the value */
    double win_rate;    /* a target win probability, above 0 and at most 1; default NaN (none) */
    double goal_target; /* read only for the goals that have a target */
    int32_t goal;       /* a bidshade_goal */
    int32_t auction;    /* a bidshade_auction */
    uint64_t seed;      /* default 0: use the workspace's random state. Any other seed makes the bid reproducible. */
    bidshade_string placement;
    bidshade_string campaign;         /* matched ignoring case and surrounding whitespace */
    const bidshade_feature *features; /* in any order, with distinct names */
    size_t feature_count;
} bidshade_request;

typedef struct {
    double price; /* 0 for no bid, and after an error */
    uint64_t model_version;
    int32_t status;        /* a bidshade_status */
    int32_t binding_limit; /* a bidshade_limit */
} bidshade_result;

/* The caller provides the storage for both. A workspace works with every model, also after a switch between them. */
typedef struct {
    uint64_t opaque[8];
} bidshade_model;

typedef struct {
    uint64_t opaque[4096];
} bidshade_workspace;

/* Load and verify a snapshot file, or the model.snapshot of a directory. The content is copied to a read-only mapping,
 * so later changes to the file do not affect the model. After an error, *model is unchanged. */
int bidshade_open(bidshade_model *model, const char *path);

/* Release a model that bidshade_open filled in. No other thread may be using it. Closing it again does nothing. */
void bidshade_close(bidshade_model *model);

/* Return the snapshot's version number, or 0 for a closed model. */
uint64_t bidshade_get_model_version(const bidshade_model *model);

/* `seed` starts the random sequence for exploration. Give each workspace a different one. */
void bidshade_init_workspace(bidshade_workspace *workspace, uint64_t seed);

void bidshade_init_request(bidshade_request *request);

int bidshade_bid(const bidshade_model *model, bidshade_workspace *workspace, const bidshade_request *request,
                 bidshade_result *result);

/* The same as `count` calls of bidshade_bid. An invalid request does not stop the others. Returns the first error. */
int bidshade_bid_batch(const bidshade_model *model, bidshade_workspace *workspace, const bidshade_request *requests,
                       size_t count, bidshade_result *results);

/* Store the probability that `price` wins and is served. It is 0 below the floor, and constant above the value. */
int bidshade_predict_win_probability(const bidshade_model *model, bidshade_workspace *workspace,
                                     const bidshade_request *request, double price, double *probability);

/* Return a static description of a status. */
const char *bidshade_get_status_message(int status);

#ifdef __cplusplus
}
#endif

#endif
