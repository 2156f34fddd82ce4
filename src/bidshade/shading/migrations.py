"""Migration of a shader's saved state from formats 1 and 2 to the current format."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.budgeting.account import ACCOUNT
from bidshade.budgeting.buckets import EXCHANGE_SPEND
from bidshade.budgeting.budget import Budget
from bidshade.budgeting.controller import CONTROLLER
from bidshade.budgeting.migrations import ACCOUNT_1, migrate_account_1, migrate_accounts_2, migrate_controller_2
from bidshade.core.prices import create_tick, ticks_to_price
from bidshade.core.saved import FORMAT_VERSION, State
from bidshade.shading.policies.landscape.migrations import migrate_landscape_arrays
from bidshade.shading.policies.landscape.policy import LANDSCAPE
from bidshade.shading.policies.rivals.logistic import LOGISTIC
from bidshade.shading.policies.rivals.lognormal import LOGNORMAL
from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.runtime.arrays import ModelArrays

_MAX_BUDGET_AMOUNT = 1e12  # the largest amount that Budget accepts
# The policies' state fields in formats 1 and 2, and their current names.
_RENAMED_STATE_FIELDS = {
    "recent_values": "recent_value_keys", "amount_names": "numeric_feature_names",
    "amount_counts": "numeric_value_counts", "amount_used": "numeric_last_used",
    "amount_samples": "numeric_samples", "outcomes": "outcome_count", "priced": "min_to_win_fraction",
    "value_evidence": "value_information", "market": "serve_rate_bound", "wins": "win_count",
    "missing_wins": "missing_win_count", "share_revised": "revised_fraction", "has_seen_prices": "has_min_to_win",
    "results": "result_counts", "results_priced": "min_to_win_counts", "outbid": "outbid_count",
    "passed": "serve_regression_sums", "uses_minimums": "uses_min_to_win",
    "rate_correction": "win_rate_corrections", "controller": "goal_controller",
}  # fmt: skip


def migrate_state(state: State, target: ModelArrays) -> State:
    """Return `state` in the current format. `target`, a new model with the same settings, supplies missing arrays."""
    settings, arrays = dict(state.settings), dict(state.arrays)
    version = settings.get("version", 1)
    if version >= FORMAT_VERSION:
        return state
    old_accounts = _migrate_format_1_budgets(settings, arrays) if version == 1 else arrays["accounts"]
    account_count = min(len(settings["budgets"]), len(old_accounts))
    arrays["accounts"], arrays["controllers"] = np.zeros(account_count, ACCOUNT), np.zeros(account_count, CONTROLLER)
    arrays["exchange_spend"] = np.zeros(0, EXCHANGE_SPEND)
    for index in range(account_count):
        migrate_accounts_2([old_accounts[index]], arrays["accounts"][index])
        migrate_controller_2(old_accounts[index], arrays["controllers"][index])
    defaults = target.get_shared_state() | target.tables[1].copy_rows()
    _migrate_policy_state(arrays, version, defaults, target)
    arrays = defaults | arrays
    return State(
        {"trained_on": [], "exchange_names": [], "limits": {}} | settings | {"version": FORMAT_VERSION}, arrays
    )


def _migrate_policy_state(arrays: dict[str, Any], version: int, defaults: dict[str, Any], target: ModelArrays) -> None:
    """Convert the policy's rows and state fields in `arrays` from format `version`, in place."""
    if target.policy is LANDSCAPE:
        migrate_landscape_arrays(arrays, version, defaults, len(target.tables[1].entries))
    elif target.policy in (LOGISTIC, LOGNORMAL):  # format 1 has no columns for the serve rate
        arrays["rows"] = _pad_columns(arrays["rows"], target.tables[0].rows.shape[1])
    for name, array in arrays.items():
        if name.startswith("own.amount_"):  # format 2 has 16 slots for numeric features
            arrays[name] = _pad_columns(array, MAX_FEATURES)
    # The old arrays stay, since a user's policy may have fields with those names.
    for old_name, new_name in _RENAMED_STATE_FIELDS.items():
        if f"own.{old_name}" in arrays:
            arrays.setdefault(f"own.{new_name}", arrays[f"own.{old_name}"])
    # Format 1 learned non-integer feature values as categories, and format 2 kept those rows. Their keys are
    # hashes, so the rows cannot be converted to numeric features.
    arrays["own.has_fractional_categories"] = np.ones(1, bool)


def _pad_columns(array: NDArray[Any], column_count: int) -> NDArray[Any]:
    """Return `array` with zeros appended on axis 1, up to the length `column_count`."""
    return np.pad(array, [(0, 0), (0, column_count - array.shape[1]), *[(0, 0)] * (array.ndim - 2)])


def _migrate_format_1_budgets(settings: dict[str, Any], arrays: dict[str, Any]) -> list[Any]:
    """Add `budgets` to `settings`, and return the accounts converted to format 2."""
    # `copy-state` could leave accounts that have no campaign.
    accounts = arrays["accounts"].astype(ACCOUNT_1, casting="equiv")[: None if settings["campaigns"] else 0]
    settings["budgets"] = {}
    for name, account in zip(settings["campaigns"], accounts, strict=True):
        amount = min(ticks_to_price(create_tick(settings["tick"]), int(account["limit"])) / 1000, _MAX_BUDGET_AMOUNT)
        settings["budgets"][name] = asdict(Budget(amount, *account[["period", "start", "horizon"]].item()))
    return [migrate_account_1(account) for account in accounts]
