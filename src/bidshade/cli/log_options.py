"""The options shared by every command that reads a log."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bidshade.core.errors import InputError
from bidshade.logs.options import DATE_FORMATS, PRICE_COLUMNS, PRICE_UNITS, LogOptions


def _create_log_option(flag: str, metavar: str | None, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel="Reading the log")


def _parse_log_options(
    column: Annotated[
        list[str] | None, _create_log_option("--column", "NAME=HEADER", "Map a column's name, as in value=max_cpm.")
    ] = None,
    feature: Annotated[list[str] | None, _create_log_option("--feature", "NAME", "Use a column as a feature.")] = None,
    skip_bad_rows: Annotated[
        bool, _create_log_option("--skip-bad-rows", None, "Drop and count bad rows instead of stopping.")
    ] = False,
    price_unit: Annotated[
        list[str] | None,
        _create_log_option("--price-unit", "UNIT", f"{', '.join(PRICE_UNITS)}. For one column: floor=micros."),
    ] = None,
    decimal: Annotated[str | None, _create_log_option("--decimal", "MARK", "The decimal mark: '.' or ','.")] = None,
    date_format: Annotated[
        str | None, _create_log_option("--date-format", "FORMAT", f"{', '.join(DATE_FORMATS)} or a strptime pattern.")
    ] = None,
    timezone: Annotated[
        str | None, _create_log_option("--timezone", "ZONE", "The time zone of times without one. UTC by default.")
    ] = None,
    encoding: Annotated[
        str | None, _create_log_option("--encoding", "NAME", "The text encoding, such as cp1252. UTF-8 by default.")
    ] = None,
    currency: Annotated[
        str | None, _create_log_option("--currency", "CODE", "The prices' currency, such as USD.")
    ] = None,
    sql: Annotated[
        str | None,
        _create_log_option("--sql", "QUERY", "Read the result of a DuckDB query or .sql file. LOG is the table `log`."),
    ] = None,
    settings: Annotated[
        Path | None, _create_log_option("--settings", "FILE", "Read these options from FILE. bidshade.toml by default.")
    ] = None,
    no_settings: Annotated[bool, _create_log_option("--no-settings", None, "Read no settings file.")] = False,
) -> LogOptions:
    """Combine the command-line options with the settings file. `add_log_options` exposes this signature to Typer."""
    from bidshade.logs.settings import DEFAULT_SETTINGS_PATH, merge_settings_file

    columns: dict[str, str] = {}
    for pair in column or ():
        canonical_name, _, source_name = map(str.strip, pair.partition("="))
        if not canonical_name or not source_name:
            raise InputError(f"--column takes NAME=HEADER, as in value=max_cpm, got {pair!r}")
        if columns.setdefault(canonical_name, source_name) != source_name:
            raise InputError(
                f"--column maps {canonical_name} twice: to {columns[canonical_name]!r} and {source_name!r}"
            )
    units: dict[str, str] = {}
    # A unit for one column overrides a unit for all columns, regardless of the order of the arguments.
    for pair in sorted(price_unit or (), key=lambda pair: "=" in pair):
        name, _, unit = map(str.strip, pair.lower().rpartition("="))
        units |= dict.fromkeys([name] if name else PRICE_COLUMNS, unit)
    cli_options = LogOptions(
        columns, feature or (), skip_bad_rows, date_format, timezone, encoding, decimal, units, currency, sql=sql
    )
    path = None if no_settings else settings or (DEFAULT_SETTINGS_PATH if DEFAULT_SETTINGS_PATH.is_file() else None)
    if (options := merge_settings_file(cli_options, path)) != cli_options and not settings:
        typer.echo(f"Reading with the settings in {path}; --no-settings leaves them out.", err=True)
    return options


def add_log_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the `log_options: LogOptions` parameter of `command` with the options of `_parse_log_options`."""
    log_parameters = inspect.signature(_parse_log_options).parameters
    command_parameters = inspect.signature(command, eval_str=True).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> Any:
        log_options = _parse_log_options(**{name: arguments.pop(name) for name in log_parameters if name in arguments})
        return command(**arguments, log_options=log_options)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*command_parameters.values(), *log_parameters.values())
        if parameter.name != "log_options"
    ]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
