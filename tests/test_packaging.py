"""Test the built wheel from outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Build and extract the wheel. Return a directory that shadows the checkout when it is on PYTHONPATH."""
    directory = tmp_path_factory.mktemp("wheel")
    run_command(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, REPOSITORY_ROOT)
    run_command(sys.executable, "-m", "zipfile", "--extract", next(directory.glob("*.whl")), directory / "site")
    return directory / "site"


def test_wheel_contains_every_package_file(site_directory):
    def list_files(directory):
        return {path.relative_to(directory) for path in directory.rglob("*.*") if "__pycache__" not in path.parts}

    assert list_files(site_directory / "bidshade") == list_files(REPOSITORY_ROOT / "src" / "bidshade")


def test_read_only_install_caches_compiled_kernels(site_directory, tmp_path):
    # A regular file named __pycache__ prevents even root from writing a cache there.
    for package in site_directory.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"PYTHONPATH": str(site_directory), "XDG_CACHE_HOME": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    program = "import bidshade; print(bidshade.__file__, bidshade.Shader('fixed-ratio').bid(2.0).price)"
    first_output, second_output = (
        run_command(sys.executable, "-c", program, cwd=tmp_path, env=environment) for _ in range(2)
    )
    assert f"{site_directory}/bidshade/__init__.py 1.2" in second_output
    assert "data saved" in first_output
    assert "data saved" not in second_output


def test_read_only_install_runs_without_writable_home(site_directory, tmp_path):
    for package in site_directory.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home")) | {
        "PYTHONPATH": str(site_directory)
    }
    program = "import bidshade; print(bidshade.Shader('fixed-ratio').bid(2.0).price)"
    assert run_command(sys.executable, "-c", program, cwd=tmp_path, env=environment) == "1.2\n"
