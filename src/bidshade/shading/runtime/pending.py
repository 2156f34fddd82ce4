"""The queue of bids that await a result, used to infer losses that the caller reports late or never.

A model trained on wins alone would predict that any price wins. So when an exchange's losses stop arriving in time,
its results are learned in bid order, and a bid that is still open at the timeout is learned as a loss. Ages and
timeouts are measured in bids, which needs no timestamps and keeps runs reproducible. A bid's sequence number is the
low 32 bits of its id.

A weighted result already accounts for unreported ones, so the first weight other than 1 disables inference permanently.
"""

import math
from typing import Any

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel
from bidshade.feedback.delays import DELAY_HISTOGRAM, get_timeout, record_delay
from bidshade.feedback.outage import MIN_CONSECUTIVE_TIMEOUTS, OUTAGE_FIELDS, is_outage, needs_probes, record_result
from bidshade.shading.policy import MAX_FEATURES, Auction, Outcome

# With more open bids than this, only a sample is learned. It is selected before any result is known.
MAX_PENDING_BIDS = 2**15
MAX_EXCHANGES = 64
SEQUENCE_BITS = 32
SEQUENCE_MASK = (1 << SEQUENCE_BITS) - 1
# Losses are inferred once `consecutive_win_count` exceeds _MIN_CONSECUTIVE_WINS + _CONSECUTIVE_WINS_FACTOR times
# its moving average, whose learning rate is _CONSECUTIVE_WINS_RATE.
_MIN_CONSECUTIVE_WINS, _CONSECUTIVE_WINS_FACTOR, _CONSECUTIVE_WINS_RATE = 4, 6.0, 0.02
# They are also inferred while `timeout_fraction` exceeds _MAX_TIMEOUT_FRACTION.
_MAX_TIMEOUT_FRACTION, _TIMEOUT_LEARNING_RATE, _MIN_SAMPLED_AGE = 0.25, 1 / 512, 64
_MIN_LEARNED_COUNT = 100  # with fewer outcomes, a few wins without losses would lower bids too far to win again
_MAX_COLD_START_BIDS = 2_000  # an untrained model starts probing after this many bids
_PRICE_RATIO_WINDOW = 256  # results; a round value that follows a change of the caller's rule quickly
EMPTY, OPEN, HAS_RESULT, TIMED_OUT = range(4)  # values of PENDING_BID.state

# A slot of the ring buffer, at index `id % MAX_PENDING_BIDS`. Most fields are those of Auction and Outcome.
PENDING_BID = np.dtype(
    [
        ("id", "i8"), ("previous_id", "i8"),  # the previous bid on the same exchange
        ("state", "i1"), ("exchange_index", "u1"), ("feature_count", "u1"), ("shaded", "?"), ("won", "?"),
        *((name, "i8") for name in ("low", "high", "goal", "price_ticks", "min_to_win_ticks", "reported_min_ticks")),
        *((name, "f8") for name in ("value", "time", "win_rate", "current_bid", "goal_target", "paid_ticks")),
        ("placement", "u8"), ("feature_keys", "u8", MAX_FEATURES), ("packed_numbers", "u8", MAX_FEATURES),
    ],
    align=True,
)  # fmt: skip
EXCHANGE_FEEDBACK = np.dtype(
    [
        ("key", "u8"), *OUTAGE_FIELDS, ("delays", DELAY_HISTOGRAM),
        ("next_sequence", "i8"),  # the sequence number from which results are learned in order
        ("last_win_sequence", "i8"),  # the newest sequence number when the last win arrived
        ("consecutive_win_count", "i8"),  # wins that followed an open bid, since the last loss that arrived in time
        ("mean_consecutive_wins", "f8"),
        ("timeout_fraction", "f8"),  # the moving average fraction of non-winning bids that get no result
        ("log_price_ratio", "f8"), ("price_ratio_count", "f8"),  # of submitted prices to bids: a moving average
        ("last_bid_id", "i8"), ("result_count", "i8"),  # the number of bids in state HAS_RESULT
        ("infers_losses", "?"), ("has_losses", "?"),  # whether a loss has ever arrived in time
    ],
    align=True,
)  # fmt: skip
PENDING_QUEUE = np.dtype(
    [
        ("newest_id", "i8"),
        ("last_reported_id", "i8"),
        # wins that followed an open bid, on exchanges that have never reported a loss
        ("lossless_win_count", "i8"),
        ("cold_start_bid_count", "i8"),  # bids made before any result was learned
        ("sweep_index", "i8"),  # the next exchange that `pop_due_bid` visits
        ("sweep_count", "i8"),  # the exchanges that `pop_due_bid` has still to visit
        ("is_sampled", "i8"),  # 1 once a result has had a weight other than 1
        ("exchanges", EXCHANGE_FEEDBACK, MAX_EXCHANGES),
    ]
)


@kernel
def find_exchange(queue: Any, key: np.uint64) -> int:
    """Return the index of an exchange's feedback record, creating it if needed. In a full table, records are shared."""
    key |= np.uint64(1)
    index = int(key >> np.uint64(40)) % MAX_EXCHANGES
    for _ in range(MAX_EXCHANGES):
        exchange = queue.exchanges[index]
        if not exchange.key:
            exchange.key, exchange.next_sequence = key, queue.newest_id & SEQUENCE_MASK
        if exchange.key == key:
            break
        index = (index + 1) % MAX_EXCHANGES
    return index


@kernel
def _get_age(queue: Any, bid_id: int) -> int:
    """Return the number of bids made since `bid_id`, which may also be a sequence number."""
    return (queue.newest_id - bid_id) & SEQUENCE_MASK


@kernel
def _is_reordering_results(exchange: Any) -> bool:
    return exchange.infers_losses or exchange.result_count > 0


@kernel
def _get_max_age(exchange: Any) -> int:
    """Return the age, in bids, after which a pending bid may be overwritten, as during an outage."""
    return int(2 * get_timeout(exchange.delays))


@kernel
def is_probing(queue: Any, exchange: Any) -> bool:
    """Return whether the exchange is in an outage that calls for probe bids."""
    is_overdue = exchange.infers_losses and _get_age(queue, exchange.last_win_sequence) > get_timeout(exchange.delays)
    return is_overdue and needs_probes(exchange, is_outage(exchange, True))


@kernel
def count_cold_start_bid(queue: Any) -> bool:
    """Count a bid of an untrained model. Return True once its bids may be too low ever to win."""
    queue.cold_start_bid_count += 1
    return queue.cold_start_bid_count > _MAX_COLD_START_BIDS


@kernel
def add_bid(queue: Any, pending: Any, bid_id: int, exchange_index: int, auction: Auction, price_ticks: int) -> None:
    """Store an open bid of `price_ticks`, unless its slot holds a bid that is still needed."""
    exchange, bid = queue.exchanges[exchange_index], pending[bid_id % MAX_PENDING_BIDS]
    exchange.unresolved_count += 1
    previous_id, exchange.last_bid_id = exchange.last_bid_id, bid_id
    if bid.state == OPEN or bid.state == HAS_RESULT:
        slot_exchange = queue.exchanges[bid.exchange_index]
        if _is_reordering_results(slot_exchange) and _get_age(queue, bid.id) <= _get_max_age(slot_exchange):
            return
        slot_exchange.result_count -= bid.state == HAS_RESULT
    bid.id, bid.state, bid.exchange_index, bid.price_ticks = bid_id, OPEN, exchange_index, price_ticks
    bid.previous_id = previous_id
    bid.won, bid.min_to_win_ticks, bid.reported_min_ticks, bid.paid_ticks = False, 0, 0, float(price_ticks)
    bid.value, bid.low, bid.high, bid.time = auction.value, auction.low, auction.high, auction.time
    bid.win_rate, bid.current_bid, bid.shaded = auction.win_rate, auction.current_bid, auction.shaded
    bid.goal, bid.goal_target, bid.placement = auction.goal, auction.goal_target, auction.placement
    bid.feature_count = len(auction.feature_keys)
    for index in range(len(auction.feature_keys)):
        bid.feature_keys[index] = auction.feature_keys[index]
        bid.packed_numbers[index] = auction.packed_numbers[index]


@kernel
def add_result(
    queue: Any, pending: Any, bid_id: int, exchange_index: int, outcome: Outcome, learned_count: int
) -> bool:
    """Record a reported result, and return whether to learn it now.

    If not, it is either queued for `pop_due_bid` or discarded. `learned_count` is the model's outcome count.
    """
    exchange, bid = queue.exchanges[exchange_index], pending[bid_id % MAX_PENDING_BIDS]
    state = bid.state if bid.id == bid_id else EMPTY
    if outcome.weight != 1.0 and not queue.is_sampled:
        _stop_inference(queue)
    is_local_bid = state != EMPTY or bid_id >> SEQUENCE_BITS == queue.newest_id >> SEQUENCE_BITS  # not a replica's
    if is_local_bid and not queue.is_sampled:
        _update_timeout_fraction(queue, pending, exchange_index, bid_id)
        previous = pending[bid.previous_id % MAX_PENDING_BIDS]
        is_previous_resolved = state != EMPTY and previous.id == bid.previous_id and previous.state == EMPTY
        is_previous_resolved |= bid_id == queue.last_reported_id + 1  # covers bids that are no longer in the queue
        queue.last_reported_id = bid_id
        if outcome.won and not (is_previous_resolved or exchange.has_losses):
            # Counted over all exchanges. Otherwise each one would train on several wins without losses.
            queue.lossless_win_count += 1
            is_early = state == OPEN and learned_count < _MIN_LEARNED_COUNT
            is_early &= exchange.unresolved_count > MIN_CONSECUTIVE_TIMEOUTS
            exchange.infers_losses |= is_early or queue.lossless_win_count > _MIN_CONSECUTIVE_WINS
        _update_feedback(queue, exchange, bid_id, outcome, is_previous_resolved)
    if state != EMPTY:
        _record_submitted_price(exchange, bid, outcome.price_ticks)
    # A win applies the timeouts of all exchanges. Otherwise the first exchanges to win would bias the win rate upward.
    queue.sweep_index = exchange_index
    queue.sweep_count = MAX_EXCHANGES if exchange.infers_losses and outcome.won else 1
    if state == OPEN and exchange.infers_losses:
        if _get_age(queue, bid_id) > _get_age(queue, exchange.next_sequence):  # the apparent outage was a delay
            exchange.next_sequence, exchange.consecutive_timeouts = bid_id & SEQUENCE_MASK, 0
        bid.state, bid.won, bid.paid_ticks = HAS_RESULT, outcome.won, outcome.paid_ticks
        bid.min_to_win_ticks, bid.reported_min_ticks = outcome.min_to_win_ticks, outcome.reported_min_ticks
        exchange.result_count += 1
        return False
    if state == OPEN:
        bid.state, bid.won = EMPTY, outcome.won
    return state != TIMED_OUT and not exchange.infers_losses


@kernel
def discard_bid(pending: Any, bid_id: int) -> None:
    """Remove an open bid whose result cannot be learned, so that it is not inferred to be a loss."""
    bid = pending[bid_id % MAX_PENDING_BIDS]
    if bid.id == bid_id and bid.state == OPEN:
        bid.state = EMPTY


@kernel
def _record_submitted_price(exchange: Any, bid: Any, submitted_ticks: int) -> None:
    """Store the price that was submitted, and update the ratio that estimates it for bids that get no result."""
    exchange.price_ratio_count = min(exchange.price_ratio_count + 1, _PRICE_RATIO_WINDOW)
    if bid.state == OPEN and (submitted_ticks != bid.price_ticks or exchange.log_price_ratio):
        log_ratio = math.log(submitted_ticks / bid.price_ticks)
        exchange.log_price_ratio += (log_ratio - exchange.log_price_ratio) / exchange.price_ratio_count
        bid.price_ticks = submitted_ticks


@kernel
def _stop_inference(queue: Any) -> None:
    """Disable loss inference permanently. Results already queued, all of weight 1, are still learned."""
    queue.is_sampled, queue.lossless_win_count = 1, 0
    for index in range(MAX_EXCHANGES):
        queue.exchanges[index].infers_losses = False


@kernel
def _update_timeout_fraction(queue: Any, pending: Any, exchange_index: int, bid_id: int) -> None:
    """Update the exchange's `timeout_fraction` from one earlier bid whose result is long overdue."""
    exchange = queue.exchanges[exchange_index]
    earlier_id = bid_id - _get_max_age(exchange) - _MIN_SAMPLED_AGE
    bid = pending[earlier_id % MAX_PENDING_BIDS]
    if bid.id & SEQUENCE_MASK == earlier_id & SEQUENCE_MASK and bid.exchange_index == exchange_index and not bid.won:
        is_unreported = bid.state == OPEN or bid.state == TIMED_OUT
        exchange.timeout_fraction += _TIMEOUT_LEARNING_RATE * (is_unreported - exchange.timeout_fraction)


@kernel
def _update_feedback(queue: Any, exchange: Any, bid_id: int, outcome: Outcome, is_previous_resolved: bool) -> None:
    """Update the exchange's delay histogram and `infers_losses` with one reported result."""
    age = _get_age(queue, bid_id)
    if outcome.won or outcome.reported_min_ticks:  # the timeout also covers losses that report a minimum to win
        record_delay(exchange.delays, age, queue.newest_id & SEQUENCE_MASK)
    if outcome.won:
        exchange.unresolved_count, exchange.last_win_sequence = 0, queue.newest_id & SEQUENCE_MASK
        exchange.consecutive_win_count += not is_previous_resolved
        max_win_count = _MIN_CONSECUTIVE_WINS + _CONSECUTIVE_WINS_FACTOR * exchange.mean_consecutive_wins
        exchange.infers_losses |= exchange.consecutive_win_count > max_win_count
    elif not exchange.delays.sample_count or age <= get_timeout(exchange.delays):
        exchange.has_losses = True
        deviation = exchange.consecutive_win_count - exchange.mean_consecutive_wins
        exchange.mean_consecutive_wins += _CONSECUTIVE_WINS_RATE * deviation
        exchange.consecutive_win_count, exchange.infers_losses = 0, exchange.timeout_fraction > _MAX_TIMEOUT_FRACTION
        if not _is_reordering_results(exchange):
            exchange.next_sequence = bid_id & SEQUENCE_MASK


@outlined_kernel
def pop_due_bid(queue: Any, pending: Any, reported_id: int) -> int:
    """Return the index in `pending` of the next bid to learn, or -1. No bid newer than `reported_id` times out."""
    while queue.sweep_count > 0:
        exchange = queue.exchanges[queue.sweep_index]
        if exchange.key and not exchange.has_losses and queue.lossless_win_count > _MIN_CONSECUTIVE_WINS:
            exchange.infers_losses = True
        if _is_reordering_results(exchange):
            index = _pop_exchange_bid(queue, pending, queue.sweep_index, reported_id)
            if index >= 0:
                return index
        queue.sweep_index, queue.sweep_count = (queue.sweep_index + 1) % MAX_EXCHANGES, queue.sweep_count - 1
    return -1


@kernel
def _pop_exchange_bid(queue: Any, pending: Any, exchange_index: int, reported_id: int) -> int:
    """Return the index of the exchange's oldest bid that has a result or has timed out, or -1."""
    exchange = queue.exchanges[exchange_index]
    min_age = max(get_timeout(exchange.delays), _get_age(queue, reported_id))
    for age in range(min(_get_age(queue, exchange.next_sequence), MAX_PENDING_BIDS + _get_max_age(exchange)), -1, -1):
        exchange.next_sequence = (queue.newest_id - age) & SEQUENCE_MASK
        index = exchange.next_sequence % MAX_PENDING_BIDS
        bid = pending[index]
        if bid.id & SEQUENCE_MASK != exchange.next_sequence or bid.exchange_index != exchange_index:
            continue
        if bid.state == HAS_RESULT:
            record_result(exchange, bid.won, not bid.won)
            bid.state = EMPTY
            exchange.result_count -= 1
            return index
        if bid.state == OPEN and age <= min_age:
            break
        if bid.state == OPEN and exchange.infers_losses:
            record_result(exchange, False, False)
            if not is_outage(exchange, False):  # during an outage the result is unknown, not a loss
                bid.state = TIMED_OUT
                if exchange.log_price_ratio:
                    estimated_ticks = int(bid.price_ticks * math.exp(exchange.log_price_ratio) + 0.5)
                    bid.price_ticks = min(max(estimated_ticks, bid.low), bid.high)
                return index
    return -1
