"""Conversion of accounts from formats 1 and 2, which define the field names of ACCOUNT_1 and ACCOUNT_2.

Confirmed and reserved spend are preserved, but are attributed to no exchange.
"""

import math
from typing import Any

import numpy as np

from bidshade.budgeting.budget import reset_account
from bidshade.budgeting.plan import BINS_PER_DAY, DAYS_PER_WEEK

ACCOUNT_1 = np.dtype(
    [
        ("limit", "i8"), ("period", "f8"), ("start", "f8"), ("horizon", "f8"), ("number", "i8"), ("spent", "i8"),
        ("held", "i8"), ("newest_slice", "i8"), ("slices", "i8", 32),
        ("recently_settled", "f8"), ("recently_won", "f8"),
    ]
)  # fmt: skip
ACCOUNT_2 = np.dtype(
    [
        ("limit", "i8"), ("period", "f8"), ("start", "f8"), ("horizon", "f8"), ("most_share", "f8"),
        ("clock", "f8"), ("previous", "f8"), ("auctions", "i8"), ("current", "i8"), ("closed", "i8"),
        *((name, "i8", 4) for name in ("number", "used", "spent", "open")), ("held", "f8", 4),
        ("traffic", "f4", BINS_PER_DAY), ("passed", "f4", BINS_PER_DAY + 1),
        ("bin", "i8"), ("in_bin", "f8"), ("bins_seen", "i8"),
        ("day_traffic", "f4", 2 * DAYS_PER_WEEK), ("days_passed", "f4", DAYS_PER_WEEK + 1),
        ("in_day", "f8"), ("days_seen", "i8"),
        *((name, "f8") for name in ("log_share", "wins", "unit", "committed", "in_flight")),
        *((name, "f8") for name in ("planned", "step", "deferred")),
    ],
    align=True,
)  # fmt: skip
# The fields of TRAFFIC_PROFILE, and their names in ACCOUNT_2.
_PROFILE_FIELDS = {
    "clock": "clock", "last_timestamp": "previous", "auction_count": "auctions", "bin_counts": "traffic",
    "bin_fractions": "passed", "current_bin": "bin", "current_bin_count": "in_bin", "closed_bin_count": "bins_seen",
    "day_counts": "day_traffic", "day_fractions": "days_passed", "current_day_count": "in_day",
    "closed_day_count": "days_seen",
}  # fmt: skip


def migrate_account_1(old: Any) -> Any:
    """Return an ACCOUNT_1 record as an ACCOUNT_2 record."""
    account = np.zeros(1, ACCOUNT_2)[0]
    for name in ("limit", "period", "start", "horizon"):
        account[name] = old[name]
    # Format 1 reserved the full price of every open bid, far more than its cost: cap that near 1% of the limit.
    reserved = min(old["held"], old["limit"] // 100 + 10_000)
    account["closed"], account["clock"] = old["number"], old["start"] + old["number"] * old["period"]
    account["number"][0], account["used"][0], account["spent"][0] = old["number"] + 1, 1, old["spent"]
    account["open"][0] = account["held"][0] = reserved
    return account


def migrate_accounts_2(old_accounts: list[Any], account: Any) -> None:
    """Fill a zeroed ACCOUNT with the sum of ACCOUNT_2 records, of which the service had one for each arm."""
    busiest = max(old_accounts, key=lambda old: old["auctions"])
    reset_account(account)
    account["period"], account["start"] = busiest["period"], busiest["start"]
    account["max_notice_delay_seconds"] = busiest["horizon"]
    for name, old_name in _PROFILE_FIELDS.items():
        account["profile"][name] = busiest[old_name]
    account["limit"] = sum(old["limit"] for old in old_accounts)
    account["win_count"], account["mean_cost"] = busiest["wins"], busiest["unit"]
    account["gap_end"] = math.nextafter(max(old["clock"] for old in old_accounts), math.inf)
    account["closed_index"] = busiest["closed"] - 1
    account["current_slot"] = busiest["current"]
    for slot in np.flatnonzero(busiest["used"]):
        period, period_number = account["periods"][slot], busiest["number"][slot]
        period["index"], period["last_use"] = period_number - 1, busiest["used"][slot]
        for old in old_accounts:
            for old_slot in np.flatnonzero((old["number"] == period_number) & (old["used"] > 0)):
                period["confirmed"] += old["spent"][old_slot]
                period["gap_cost"] += max(min(old["held"][old_slot], old["open"][old_slot]), 0.0)
        # These formats had no carry-over, so the limit of an ended period is raised to cover its spend.
        final_spend = 0 if slot == busiest["current"] else period["confirmed"] + period["gap_cost"]
        period["limit"] = max(account["limit"], final_spend)


def migrate_controller_2(old: Any, controller: Any) -> None:
    """Fill a CONTROLLER record from an ACCOUNT_2 record."""
    controller["log_multiplier"] = controller["delayed_log_multiplier"] = old["log_share"]
    controller["period_index"], controller["time"] = old["number"][old["current"]] - 1, old["clock"]
    controller["planned"], controller["plan_step"] = old["planned"], old["step"]
    controller["committed"], controller["deferred"] = old["committed"], old["deferred"]
