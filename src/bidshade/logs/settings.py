"""Read log options from the `[log]` table of a TOML settings file."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from bidshade.core.errors import InputError
from bidshade.logs.options import LogOptions, expand_price_units

DEFAULT_SETTINGS_PATH, LOG_TABLE_NAME = Path("bidshade.toml"), "log"


class LogSettings(msgspec.Struct, forbid_unknown_fields=True):
    """Schema of the `[log]` table. The fields are those of LogOptions, except that `price_unit` may be one unit."""

    columns: dict[str, str] = {}
    features: list[str] = []
    price_unit: str | dict[str, str] = {}
    skip_bad_rows: bool = False
    date_format: str | None = None
    timezone: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    currency: str | None = None
    sql: str | None = None


def merge_settings_file(options: LogOptions, path: Path | None) -> LogOptions:
    """Return `options` merged with the settings file at `path`. Values set in `options` take precedence."""
    if path is None:
        return options
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        table: Any = next((table for name, table in document.items() if name.lower() == LOG_TABLE_NAME), {})
        if isinstance(table, dict):
            table = {name.lower().replace("-", "_").replace(" ", "_"): value for name, value in table.items()}
        settings = msgspec.structs.asdict(msgspec.convert(table, LogSettings, strict=False))
        units = expand_price_units(settings.pop("price_unit"))
        defaults = LogOptions(**settings, price_units={name.lower(): unit.lower() for name, unit in units.items()})
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path}, [{LOG_TABLE_NAME}]: {getattr(error, 'strerror', None) or error}") from error
    merged_fields: dict[str, Any] = {name: getattr(options, name) or getattr(defaults, name) for name in settings} | {
        "columns": {**defaults.columns, **options.columns},
        "features": (*defaults.features, *options.features),
        "price_units": {**defaults.price_units, **options.price_units},
    }
    return replace(options, **merged_fields)
