import pickle
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from bidshade.cli.log_options import add_log_options
from bidshade.core.errors import InputError
from bidshade.logs.options import LogOptions


def parse_arguments(arguments):
    app, received_arguments = typer.Typer(), []

    @app.command()
    @add_log_options
    def command(path: str, log_options: LogOptions, seed: int = 0):
        received_arguments.extend([path, seed, log_options])

    CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    return received_arguments


def test_cli_options_are_parsed_into_log_options():
    path, seed, options = parse_arguments(
        "a.csv --seed 3 --column value=max_cpm --feature os --skip-bad-rows --decimal , "
        "--price-unit floor=cpm --price-unit micros"
    )
    assert (path, seed) == ("a.csv", 3)
    assert (options.columns, options.features) == ({"value": "max_cpm"}, ("os",))
    assert (options.skip_bad_rows, options.decimal) == (True, ",")
    assert (options.price_units["floor"], options.price_units["value"]) == ("cpm", "micros")
    assert pickle.loads(pickle.dumps(options)) == options
    assert parse_arguments("a.csv") == ["a.csv", 0, LogOptions()]


@pytest.mark.parametrize("flag", ["--column", "--price-unit", "--decimal", "--date-format", "--timezone", "--encoding"])
def test_invalid_option_error_names_the_flag(flag):
    with pytest.raises(InputError, match=flag):
        parse_arguments(f"a.csv {flag} nonsense")


def test_importing_cli_options_loads_no_heavy_library():
    code = "import sys, bidshade.cli.log_options; print({'numpy', 'pyarrow', 'duckdb'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
