"""Detection of problems that stop learning, recording or spending.

Health, metrics, the log and the dashboard all report the same list.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct

from bidshade.budgeting.status import SPEND_KINDS
from bidshade.service.config import ExchangeConfig, ServiceConfig
from bidshade.service.storage.summary import FEEDBACK_NEVER_RECEIVED, FEEDBACK_STOPPED, LearnerSummary

RECENT_WINDOW_SECONDS = 300  # a problem clears this long after its last evidence
OUTAGE_STATUSES = (FEEDBACK_NEVER_RECEIVED, FEEDBACK_STOPPED)
_CLOCK_SKEW_WINDOW_SECONDS = 60
# Alert thresholds. They are judgment values that keep isolated events from raising a problem.
_MIN_UNKNOWN_COUNT, _MIN_UNBILLED_COUNT, _MIN_REJECTED_COUNT, _MIN_UNTRUSTED_COUNT = 10, 10, 20, 19
_MAX_LATE_WIN_FRACTION, _MAX_UNBILLED_FRACTION, _MAX_OVERCHARGE_FRACTION = 0.3, 0.1, 0.01
_RECONCILE_REMEDY = "Send the exchange's billed total to POST /v1/budgets/reconcile."

# The remedy for each problem kind. The keys are public: they appear in /healthz and as metric labels.
REMEDIES = {
    "storage": "Free some disk space, or repair the disk. Bidding continues, but notices get 503 and budgets stop.",
    "the shared store": "Restore Redis. Bidding continues and events are spooled, but budgets stop.",
    "the store's history": "Run Redis with appendfsync always. HDEL bidshade:settings rolled-back clears this.",
    "the bid log": "Make its directory writable. Its rows are buffered until then.",
    "learning": "Send this process fewer bids, or split the traffic among several clusters.",
    "the settings": "Correct the file, and send SIGHUP again. The previous settings remain in effect.",
    "the model file": "Run bidshade deploy to use it, or restart to keep the stored model.",
    "no_notices": "Check that its win and billing notices reach the service.",
    "no_billing": "Forward its billing notices, or set billing = false for it.",
    "late_wins": "The timeout grows automatically. To start higher, send `exp`, or raise the exchange's `timeout`.",
    "expired_wins": "Its newer bids get a longer horizon. Send `exp`, or raise `horizon`.",
    "unfilled_id": "Put ${BIDSHADE_ID} in the response sent to /v1/openrtb, and use the response that is returned.",
    "unknown_id": "Send each notice to the service or cluster that made the bid, with its complete id.",
    "refused_price": "Set the exchange's `price_unit`, `notice_currency` or keys. Those wins are recorded at the bid.",
    "refused_submitted_price": "Report submitted_price to /v1/feedback, or set the exchange's `trusted_prices`.",
    "evicted": "Raise `max_pending` above the bids per second times the longest timeout.",
    "dropped": "Repair the storage. Results lack those auctions.",
    "unbooked": "Restart a stopped process within the horizon, or its spool expires. Results lack those wins.",
    "unbilled_wins": "Set billing = true for it if only billed wins are paid for, or else billing = false.",
    "untrusted_prices": "Set trusted_prices = true for it if its notices come from its own servers, or else false.",
    "unreported_wins": f"Check that every win, billing and loss notice reaches the service. {_RECONCILE_REMEDY}",
    "hard_limit": "Raise the budget's max_overspend or its period, or forward the exchange's loss notices.",
    "restored_backup": _RECONCILE_REMEDY,
    "budget_schedule": "Restart every process with the same settings.",
    "guard": "Deploy a better model, or release it with a new `trial` number.",
    "clock": "Synchronize the clocks of every host and of Redis. Budget periods and days depend on them.",
}
# Counters that are a problem while they rise, each with its minimum count and its cause.
# The problem's kind is the counter's name without the "notice:" prefix.
_COUNTER_ALERTS = {
    "notice:unfilled_id": (1, "notices had an unfilled id macro, and were rejected."),
    "notice:unknown_id": (_MIN_REJECTED_COUNT, "notices had an id that this service did not issue."),
    "notice:refused_price": (_MIN_REJECTED_COUNT, "notices had a price that is not valid for their bid."),
    "notice:refused_submitted_price": (_MIN_REJECTED_COUNT, "notices had a submitted_price that was not accepted."),
    "evicted": (1, "bids were evicted while waiting for notices, so the model trains on only a sample."),
    "dropped": (1, "events were dropped, since they could not be stored."),
    "unbooked": (1, "accepted wins reached the leader after the records of their bids had expired."),
}

log = logging.getLogger("bidshade")


class Problem(Struct, omit_defaults=True):
    """An entry in the `problems` or `notes` list of /healthz."""

    kind: str
    subject: str  # the affected exchange, campaign or arm, if any
    cause: str
    remedy: str = ""
    since: float = 0.0  # Unix time at which this process first detected it
    spend: dict[str, Any] | None = None  # the campaign's spend, by kind and by exchange


class ProblemTracker:
    """Tracks the active problems, and logs each one when it starts and when it ends."""

    def __init__(self) -> None:
        self._active_problems: dict[tuple[str, str], Problem] = {}

    def update_problems(self, problems: Iterable[Problem], now: float) -> list[Problem]:
        """Replace the active problems with `problems`, and return them with `remedy` and `since` set."""
        previous, self._active_problems = self._active_problems, {}
        for problem in problems:
            key = problem.kind, problem.subject
            problem.remedy = REMEDIES[problem.kind]
            problem.since = previous[key].since if key in previous else now
            if key not in previous:
                log.error("problem: %r", f"{problem.cause} {problem.remedy}")
            self._active_problems[key] = problem
        for key in previous.keys() - self._active_problems.keys():
            log.warning("problem cleared: %r", previous[key].cause)
        return [*self._active_problems.values()]


def is_recent(timestamp: float, summary: LearnerSummary) -> bool:
    """Return whether `timestamp` is nonzero and less than RECENT_WINDOW_SECONDS before the journal's time."""
    return bool(timestamp and summary.journal_time - timestamp < RECENT_WINDOW_SECONDS)


def has_feedback_outage(health: Any) -> bool:
    """Return whether an exchange has a feedback outage, during which bids without a notice are not taken as losses."""
    last_time = health.last_notice_time if health.status == FEEDBACK_NEVER_RECEIVED else health.last_served_time
    return bool(health.status in OUTAGE_STATUSES and health.last_unknown_time >= last_time)


def find_learning_problems(summary: LearnerSummary, config: ServiceConfig) -> Iterator[Problem]:
    """Yield problems with event counters, each exchange's feedback, and clock skew."""
    for name, (min_count, cause) in _COUNTER_ALERTS.items():
        last_time, count = summary.recent_counts.get(name, (0.0, 0.0))
        if count >= min_count and is_recent(last_time, summary):
            yield Problem(name.removeprefix("notice:"), "", f"{count:,.0f} {cause}")
    has_unfilled_ids = is_recent(summary.recent_counts.get("notice:unfilled_id", (0.0,))[0], summary)
    for name, health in summary.get_exchange_health():
        for kind, cause in (
            *_find_exchange_problems(health, summary, has_unfilled_ids),
            *_find_unset_options(health, summary, config.get_exchange_config(name)),
        ):
            yield Problem(kind, name, f"Exchange {name or '(unnamed)'}: {cause}.")
    skew_time, skew_seconds = summary.clock_skew
    if summary.journal_time - skew_time < _CLOCK_SKEW_WINDOW_SECONDS and skew_seconds:
        yield Problem("clock", "store", f"A process's clock is {skew_seconds:+,.0f} seconds from the store's.")


def _find_exchange_problems(health: Any, summary: LearnerSummary, has_unfilled_ids: bool) -> Iterator[tuple[str, str]]:
    """Yield (kind, cause) for missing, late or expired notices from one exchange."""
    unbilled_count = health.consecutive_unbilled_count
    if unbilled_count >= _MIN_UNBILLED_COUNT and is_recent(health.last_notice_time, summary):
        yield "no_billing", f"its last {unbilled_count:,} wins had no billing notice, so none is learned as a win"
    elif (
        has_feedback_outage(health)
        and health.unlearned_count >= _MIN_UNKNOWN_COUNT
        and is_recent(health.last_unknown_time, summary)
    ):
        is_new = health.status == FEEDBACK_NEVER_RECEIVED
        cause = "no notice has been received" if is_new else "win notices have stopped"
        cause += ", except some with an unfilled id" * has_unfilled_ids
        yield "no_notices", f"{cause}, so nothing is learned from it"
    if health.late_win_fraction > _MAX_LATE_WIN_FRACTION and is_recent(health.last_served_time, summary):
        yield "late_wins", f"{health.late_win_fraction:.0%} of its recent wins arrived after the timeout"
    if is_recent(health.last_expired_time, summary):
        yield "expired_wins", "wins have arrived after the horizon, so they are not recorded"


def _find_unset_options(health: Any, summary: LearnerSummary, options: ExchangeConfig) -> Iterator[tuple[str, str]]:
    """Yield (kind, cause) for unset options whose safe default charges budgets more than the exchange seems to bill."""
    if not is_recent(health.last_notice_time, summary):
        return
    if options.billing is None and health.unbilled_fraction > _MAX_UNBILLED_FRACTION:
        cause = f"{health.unbilled_fraction:.0%} of its recent wins had no billing notice, and all are recorded"
        yield "unbilled_wins", cause
    if options.trusted_prices is None and health.untrusted_count >= _MIN_UNTRUSTED_COUNT:
        discount = 1 - health.untrusted_price_sum / health.untrusted_bid_sum
        if discount > _MAX_OVERCHARGE_FRACTION:
            yield "untrusted_prices", f"its notices report {discount:.1%} less than the bids that budgets are charged"


def find_budget_problems(statuses: Mapping[str, Any], mismatched_campaigns: Iterable[str]) -> Iterator[Problem]:
    """Yield problems from each campaign's budget status, and for campaigns whose schedule differs from the leader's."""
    for campaign, status in statuses.items():
        causes = {}
        if status["wins_unreported"]:
            causes["unreported_wins"] = (
                f"wins on {_format_exchange_names(status, 'wins_unreported')} seem to be going unreported, "
                "so their presumed cost is charged to its budget"
            )
        if status["held_back"] == "hard_limit":
            causes["hard_limit"] = "it is behind its plan because its bids in flight have reached the hard limit"
        if status["restored_gap"]:
            causes["restored_backup"] = "its spend since the restored backup is unknown, and is charged as planned"
        for kind, cause in causes.items():
            yield Problem(kind, campaign, f"Campaign {campaign}: {cause}.", spend=_get_spend_breakdown(status))
    cause = "the leader has a different period, start or time zone for it, so this process makes no bids for it"
    for campaign in mismatched_campaigns:
        yield Problem("budget_schedule", campaign, f"Campaign {campaign}: {cause}.")


def get_budget_notes(statuses: Mapping[str, Any]) -> Iterator[Problem]:
    """Yield a note for each campaign with presumed spend from an outage that has ended. Notes do not degrade health."""
    for campaign, status in statuses.items():
        if not status["wins_unreported"] and (exchanges := _format_exchange_names(status, "presumed")):
            cause = f"Campaign {campaign}: unreported wins on {exchanges} are still charged to its budget."
            yield Problem("presumed_spend", campaign, cause, _RECONCILE_REMEDY, spend=_get_spend_breakdown(status))


def _format_exchange_names(status: Mapping[str, Any], field: str) -> str:
    return ", ".join(name or "(unnamed)" for name, exchange in status["exchanges"].items() if exchange[field])


def _get_spend_breakdown(status: Mapping[str, Any]) -> dict[str, Any]:
    by_exchange = {name: {kind: spend[kind] for kind in SPEND_KINDS} for name, spend in status["exchanges"].items()}
    return {kind: status[kind] for kind in SPEND_KINDS} | {"exchanges": by_exchange}
