"""Parsing and validation of the arguments that `replay`, `tune` and `train` share."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bidshade.backtest.replay.config import DEFAULT_TICK
from bidshade.backtest.replay.jobs import LogFiles
from bidshade.core.errors import InputError
from bidshade.core.validation import validate_integer
from bidshade.logs.formats.factory import to_source_list
from bidshade.logs.formats.query import find_query_path_patterns
from bidshade.logs.log import Log
from bidshade.logs.options import LogOptions, expand_price_units
from bidshade.logs.parsing.column_names import to_canonical_name
from bidshade.logs.reader import read_log
from bidshade.logs.settings import merge_settings_file
from bidshade.shading.shader import Shader

PathLike = str | os.PathLike[str]
# Called with a description and a total. Its context manager yields a function that advances the bar by a count.
ProgressBarFactory = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
_MAX_SEED_COUNT = 1_000
_PLURAL_OPTION_NAMES = {"policy": "policies", "preset": "presets", "column": "columns", "feature": "features"}


@contextmanager
def ignore_progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Act as a ProgressBarFactory that shows nothing."""
    yield lambda count: None


def parse_names(argument: str | Sequence[str] | None) -> list[str]:
    """Return the distinct names in a string, a sequence of strings or None, in order."""
    is_collection = isinstance(argument, Iterable | None) and not isinstance(argument, str)
    names: list[Any] = list(argument or ()) if is_collection else [argument]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"expected a name or a list of names, got {argument!r}")
    return list(dict.fromkeys(names))


def create_seed_range(seed: int, seeds: int) -> range:
    first_seed = validate_integer(seed, "seed", 0)
    return range(first_seed, first_seed + validate_integer(seeds, "seeds", 1, _MAX_SEED_COUNT))


def validate_policies(policies: Sequence[str], tick: float | None, memory_mb: float) -> None:
    """Construct each policy once, so that an invalid spec raises InputError before the log is read."""
    for policy in policies:
        Shader(policy, tick=DEFAULT_TICK if tick is None else tick, memory_mb=memory_mb)


def load_model(model: Shader | PathLike | None) -> Shader | None:
    """Return a copy of `model`, so that later changes to the caller's shader or file do not affect results."""
    if isinstance(model, Shader):
        return Shader.from_state(model.state())
    return Shader.load(path) if (path := validate_path(model, "model")) else None


def validate_path(path: Any, name: str) -> Path | None:
    if not isinstance(path, str | os.PathLike | None):
        raise InputError(f"{name} must be a path, got {path!r}")
    return None if path is None else Path(path)


def filter_paths(*sources: Any) -> list[Path]:
    """Return those of `sources` that are paths."""
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


class LogSource:
    """The caller's log argument and read options. It loads the log on first use, and caches it."""

    def __init__(
        self, logs: Any, read_options: Mapping[str, Any], cluster: str | None, numeric_features: str | Sequence[str]
    ) -> None:
        """`read_options` are the keyword arguments for reading the log. `numeric_features` are added to `features`."""
        self._sources, self._cluster = to_source_list(logs), cluster
        self.paths, options = filter_paths(*self._sources), _parse_log_options(read_options)
        self.numeric_features = [*map(to_canonical_name, parse_names(numeric_features))]
        self.options = replace(options, features=[*options.features, *self.numeric_features])
        self.input_paths = [
            *self.paths,
            *find_query_path_patterns(self.options.sql),
        ]  # outputs must not overwrite these
        if cluster and len(self.paths) < len(self._sources):
            raise InputError("with a cluster, logs must be given as paths, since each worker reads them itself")
        self._log = logs if isinstance(logs, Log) else None
        if self._log is not None and read_options:
            raise InputError(f"{', '.join(read_options)} cannot apply to a log that is already read")
        self._absolute_paths = tuple(str(path.absolute()) for path in self.paths)

    def load_log(self, extra_columns: Sequence[str] = (), use_weights: bool = False) -> Log:
        """Return the log, with the columns in `extra_columns` available for grouping but not as features."""
        if self._log is None:
            self._log = read_log(
                self._sources, replace(self.options, passthrough_columns=extra_columns), use_weights=use_weights
            )
        self._log = self._log.include_columns(extra_columns, use_weights)
        return self._log

    def get_job_log(self, extra_columns: Sequence[str] = ()) -> Log | LogFiles:
        """Return the log for a job: the loaded log locally, or a reference to its files for cluster workers."""
        log = self.load_log(extra_columns)
        return (
            LogFiles(self._absolute_paths, replace(self.options, passthrough_columns=extra_columns))
            if self._cluster
            else log
        )


def _parse_log_options(read_options: Mapping[str, Any]) -> LogOptions:
    options = dict(read_options)
    settings = validate_path(options.pop("settings", None), "settings")
    if (unit := options.pop("price_unit", None)) is not None:
        options["price_units"] = expand_price_units(unit)
    options["features"] = parse_names(options.get("features"))
    if not isinstance(options.get("columns", {}), Mapping):
        raise InputError(f'columns must be a mapping such as {{"value": "max_cpm"}}, got {options["columns"]!r}')
    field_names = [field.name for field in fields(LogOptions)]
    for name in options.keys() - field_names:
        if name in _PLURAL_OPTION_NAMES:
            raise InputError(f"there is no option {name!r}; it is called {_PLURAL_OPTION_NAMES[name]}")
        names = ", ".join(option for option in field_names if option not in ("price_units", "passthrough_columns"))
        raise InputError(f"there is no option {name!r}; those for reading the log are {names}, price_unit and settings")
    return merge_settings_file(LogOptions(**options), settings)
