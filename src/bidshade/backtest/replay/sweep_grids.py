"""Grids of policy specs for `tune`: presets, and expansion of user-defined axes."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod

from bidshade.core.errors import InputError

MAX_GRID_SIZE = 10_000


def expand_grid(policy: str, axes: Mapping[str, Sequence[object]]) -> tuple[str, ...]:
    """Return a spec for every combination of the values in `axes`, keeping the parameters that `policy` sets.

    >>> expand_grid("d-ts:target=0.8", {"threshold": [100, 500]})
    ('d-ts:target=0.8,threshold=100', 'd-ts:target=0.8,threshold=500')
    """
    if (size := prod(map(len, axes.values()))) > MAX_GRID_SIZE:
        raise InputError(f"grid must have at most {MAX_GRID_SIZE:,} settings, got {size:,}")
    name, _, fixed_arguments = policy.partition(":")
    combinations = product(*([f"{key}={value}" for value in values] for key, values in axes.items()))
    suffixes = (",".join(filter(None, (fixed_arguments, *combination))) for combination in combinations)
    return tuple(dict.fromkeys(f"{name}:{suffix}" if suffix else name for suffix in suffixes))


# The `table-N` grids are those of the tables in chapter 4 of Tilli's thesis.
PRESET_GRIDS = {
    "landscape": expand_grid("landscape", {"optimism": (0, 0.5, 1.15, 1.5, 2)}),
    "fixed-ratio": expand_grid("fixed-ratio", {"ratio": [tenths / 10 for tenths in range(1, 10)]}),
    "table-1": expand_grid("epsilon-greedy", {"epsilon": (0.001, 0.01, 0.05, 0.1, 0.2)}),
    "table-2": expand_grid("sw-ucb", {"window": range(400, 1001, 100)}),
    "table-3": expand_grid("ed-ucb", {"decay": (0.9, 0.99, 0.999, 0.9999, 0.99999)}),
    "table-4": expand_grid("edsw-ucb:decay=0.99", {"window": (2500, 5000, 8000, 10_000, 12_000, 15_000)}),
    "table-5": expand_grid("ts", {"target": [*(tenths / 10 for tenths in range(1, 10)), 0.99]}),
    "table-6": expand_grid("d-ts:target=0.9", {"threshold": (100, 500, 1000, 5000, 7500, 10_000, 15_000)}),
    "arm-step": tuple(
        spec
        for policy in ("epsilon-greedy", "ed-ucb", "d-ts")
        for spec in expand_grid(policy, {"step": (0.01, 0.02, 0.05, 0.1, 0.2)})
    ),
}
_PRESET_GROUPS = {"thesis": [*(f"table-{number}" for number in range(1, 7)), "arm-step"]}


def get_preset_grids(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the specs of each named preset. A group name expands to its members."""
    for name in names:
        if name not in PRESET_GRIDS and name not in _PRESET_GROUPS:
            raise InputError(f"unknown preset {name!r}; choose from {', '.join([*PRESET_GRIDS, *_PRESET_GROUPS])}")
    return {member: PRESET_GRIDS[member] for name in names for member in _PRESET_GROUPS.get(name, [name])}
