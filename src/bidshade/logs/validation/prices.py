"""Detect implausible prices, and report the likely cause: a wrong unit or column mapping."""

import math
from collections.abc import Mapping
from itertools import permutations

import numpy as np
import pyarrow as pa

from bidshade.core.errors import InputError
from bidshade.logs.batch import FloatArray
from bidshade.logs.options import PRICE_COLUMNS, PRICE_UNITS

_MAX_PRICE_RATIO = 300  # columns that differ by a larger factor are assumed to have different units
_TYPICAL_CPM, _MIN_TYPICAL_CPM, _MAX_TYPICAL_CPM = 2.0, 0.02, 20_000.0  # round values, used only to suggest a unit
_MAX_MEDIAN_VALUE_CPM = 300_000  # a higher median is implausible in any currency
_NEGLIGIBLE_ROW_FRACTION = 0.01
_SAMPLE_ROW_COUNT, MIN_SAMPLE_ROW_COUNT = 8_192, 10  # rows examined, and the minimum for a conclusion


def validate_price_units(
    numbers: Mapping[str, FloatArray], source_name: str, headers: Mapping[str, str], units: Mapping[str, str]
) -> None:
    """Raise InputError if the price columns' medians suggest a wrong unit.

    `numbers` have already been converted to CPM from `units`. `headers` maps canonical names to the file's names.
    """
    prices = {name: numbers[name][:_SAMPLE_ROW_COUNT] for name in PRICE_COLUMNS if name in headers}
    sorted_prices = {name: np.sort(cpm[(cpm > 0) & (cpm < np.inf)]) for name, cpm in prices.items()}
    sorted_prices = {
        name: cpm for name, cpm in sorted_prices.items() if len(cpm) > _NEGLIGIBLE_ROW_FRACTION * len(prices[name])
    }
    medians = {name: float(cpm[len(cpm) // 2]) for name, cpm in sorted_prices.items()}
    raw_medians = {name: cpm * PRICE_UNITS[units.get(name, "cpm")] for name, cpm in medians.items()}

    def suggest_units(*names: str) -> str:
        candidates = (medians[name] for name in reversed(names) if _MIN_TYPICAL_CPM < medians[name] < _MAX_TYPICAL_CPM)
        reference_cpm = next(candidates, _TYPICAL_CPM)
        return " ".join(f"--price-unit {name}={_infer_price_unit(raw_medians[name], reference_cpm)}" for name in names)

    for high, low in permutations(medians, 2):
        # A floor or minimum far below the other prices is normal.
        if low in ("floor", "exchange_minimum") or units.get(high) == units.get(low) == "cpm":
            continue
        upper_quartile = sorted_prices[low][len(sorted_prices[low]) * 3 // 4]
        if medians[high] > _MAX_PRICE_RATIO * upper_quartile:
            raise InputError(
                f"{source_name}: the median of {headers[high]} is {medians[high]:g} and that of {headers[low]} is "
                f"{medians[low]:g}, so their units seem to differ. Try {suggest_units(high, low)}, "
                "or --price-unit cpm if they are correct"
            )
    if medians.get("value", 0) > _MAX_MEDIAN_VALUE_CPM and "value" not in units:
        raise InputError(
            f"{source_name}: the median of {headers['value']} is {medians['value']:g}, too high for a CPM. Try "
            f"--price-unit {_infer_price_unit(medians['value'], _TYPICAL_CPM)}, or --price-unit cpm if it is correct"
        )


def _infer_price_unit(raw_price: float, reference_cpm: float) -> str:
    """Return the unit that puts `raw_price` closest to `reference_cpm`. Cents are excluded: they resemble yen."""
    units = (unit for unit in PRICE_UNITS if unit != "cents")
    return min(units, key=lambda unit: abs(math.log(raw_price / PRICE_UNITS[unit] / reference_cpm)))


class WinnabilityValidator:
    """Checks that a bid equal to the value would win at least one auction of the log."""

    def __init__(self) -> None:
        self._row_count = self._positive_value_count = self._above_floor_count = self._winnable_count = 0

    def add(self, batch: pa.RecordBatch) -> None:
        if self._winnable_count or "value" not in batch.schema.names:
            return
        value, floor, price = (
            batch.column(name).to_numpy() if name in batch.schema.names else 0.0
            for name in ("value", "floor", "market_price")
        )
        clears_floor = (value > np.float64(0)) & (value >= floor)
        self._row_count += len(batch)
        self._positive_value_count += int((value > np.float64(0)).sum())
        self._above_floor_count += int(clears_floor.sum())
        zero_count = int((clears_floor & (price == 0)).sum())
        self._winnable_count += int((clears_floor & ~(price > value)).sum())
        if zero_count < _NEGLIGIBLE_ROW_FRACTION * len(batch) and np.ndim(price) > 0:
            self._winnable_count -= zero_count  # rare zero prices are not evidence that the columns are correct

    def require_winnable_auction(self, log_name: str) -> None:
        if self._row_count < MIN_SAMPLE_ROW_COUNT or self._winnable_count:
            return
        if not self._positive_value_count:
            cause = "every value is 0. Map the correct column with --column value=HEADER"
        else:
            column = "market_price" if self._above_floor_count else "floor"
            cause = (
                f"{column} is always above the value. They may be swapped, or in different currencies or units; "
                f"see --column and --price-unit {column}=UNIT"
            )
        raise InputError(
            f"{log_name}: bidding the value wins none of its {self._row_count:,} auctions, because {cause}"
        )
