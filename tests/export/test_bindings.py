"""Build and run the exported Go, Java, C and Python bindings with real compilers."""

import json
import math
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import zlib
from itertools import islice
from pathlib import Path

import pytest

from bidshade import Budget, Limits, Scorer, Shader, export_model
from bidshade.core.categories import format_category
from bidshade.export.vectors import VECTORS_FILE_NAME, generate_requests, write_vectors

VECTOR_COUNT, TRAINING_COUNT = 100_000, 12_000
JNA_PATH = Path("/usr/share/java/jna.jar")
EXAMPLE_OUTPUT = re.compile(r"bid \d+(\.\d+)? CPM, model version 7\n")

JAVA_NUMBER_FORMATTER = """
package bidshade;

class FormatNumbers {
    public static void main(String[] arguments) throws Exception {
        for (String line : new String(System.in.readAllBytes()).split("\\n")) {
            System.out.println(Numbers.formatNumber(Double.longBitsToDouble(Long.parseLong(line))));
        }
    }
}
"""
GO_NUMBER_FORMATTER = """
package bidshade

import ("fmt"; "math"; "testing")

func TestFormatNumbers(t *testing.T) {
    for bits := int64(0); ; {
        if _, err := fmt.Scan(&bits); err != nil { return }
        fmt.Printf("%s\\n", appendNumber(nil, math.Float64frombits(uint64(bits))))
    }
}
"""


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"{name} is not on PATH")


def run_command(*command, **options):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_go(directory, *arguments, **variables):
    require_programs("go", "gcc")
    return run_command("go", *arguments, cwd=directory / "go", env=os.environ | variables)


def compile_c(directory, name, compiler="gcc"):
    require_programs(compiler)
    options = ("-std=gnu11", "-O1", "-Wall", "-Wextra", "-Werror", "-I.", "-L.", "-Wl,-rpath,$ORIGIN")
    run_command(compiler, *options, f"c/{name}.c", "-lbidshade", "-lm", "-o", name, cwd=directory)
    return directory / name


@pytest.fixture(scope="module")
def shader():
    """Return a shader trained on the vectors' placements, features, campaigns and goals."""
    limits = {"Sale": Limits(0.4, 2.0, 0.7), "STRASSE": Limits(max_bid=1.5)}
    shader, rng = Shader(limits=limits, budgets={"ÉTÉ": Budget(goal="roas=1.5")}), random.Random(0)
    for request in generate_requests(shader, TRAINING_COUNT, seed=1):
        del request["seed"]
        request.pop("timestamp", None)  # random times would disturb the budget's periods
        if "goal_target" in request:
            request["goal"] += f"={request.pop('goal_target')}"
        categories = (request["placement"], request["features"].get("size"), request["features"].get("größe"))
        level = sum(zlib.crc32(format_category(category).encode()) % 100 for category in categories)
        bid = shader.bid(**request)
        shader.observe(bid, (bid.price or 0) >= (0.3 + level / 150) * rng.lognormvariate(0, 0.1))
    return shader


@pytest.fixture(scope="module")
def export_directory(shader, tmp_path_factory):
    """Return an export whose vector file has VECTOR_COUNT vectors, scored by Python's Scorer."""
    require_programs("ld")
    directory = tmp_path_factory.mktemp("export")
    scorer = Scorer(export_model(shader, directory, model_version=7))
    write_vectors(scorer, generate_requests(scorer, VECTOR_COUNT, seed=2), directory / VECTORS_FILE_NAME)
    return directory


@pytest.fixture(scope="module")
def second_snapshot(tmp_path_factory):
    return export_model(Shader(), tmp_path_factory.mktemp("second"), snapshot_only=True, model_version=8)


@pytest.fixture(scope="module")
def java_command(export_directory, tmp_path_factory):
    """Compile the Java sources, and return the command that runs one of their classes."""
    require_programs("javac", "java")
    if not JNA_PATH.exists():
        pytest.skip(f"{JNA_PATH} does not exist; install libjna-java")
    classes = tmp_path_factory.mktemp("classes")
    (classes / "FormatNumbers.java").write_text(JAVA_NUMBER_FORMATTER)
    sources = [*export_directory.rglob("*.java"), classes / "FormatNumbers.java"]
    options = ("--release", 17, "-encoding", "ascii", "-Xlint:all,-path", "-Werror")
    run_command("javac", *options, "-cp", JNA_PATH, "-d", classes, *sources)
    return "java", "-cp", f"{JNA_PATH}:{classes}", f"-Djna.library.path={export_directory}"


def test_vectors_depend_on_learned_state(export_directory):
    scorer = Scorer(export_directory)

    def get_price(**arguments):
        scorer.reseed(1)
        return scorer.bid(5.0, **arguments).price

    def get_curve(**arguments):
        context = scorer.bid(2.4, **arguments).context
        return tuple(scorer.predict_win_probability(context, price) for price in (1.0, 1.5))

    assert len({get_curve(placement=name) for name in ("Zürich", "東京", "🙂", "unseen")}) == 4
    assert len({get_curve(features={"größe": size}) for size in ("🙂", 7, 1e-7, 1e21, 0.25, None)}) == 6
    assert get_price(campaign="été") != get_price(campaign="unseen", goal="roas=1.5")
    assert get_price(campaign=" Straße ", auction="second-price") == 1.5
    with (export_directory / VECTORS_FILE_NAME).open(encoding="utf-8") as file:
        vectors = [json.loads(line) for line in islice(file, 5_000)]
    expected_limits = {None, "floor", "value", "min_bid", "max_bid", "max_shade", "pace"}
    assert {vector["binding_limit"] for vector in vectors} == expected_limits
    assert sum("win_probability" in vector for vector in vectors) > len(vectors) / 2


def test_go_matches_python(export_directory):
    assert f" {VECTOR_COUNT} vectors match" in run_go(export_directory, "test", "-v", "./...")


def test_java_matches_python(export_directory, java_command):
    assert run_command(*java_command, "bidshade.CheckVectors", export_directory) == f"{VECTOR_COUNT} vectors match\n"


def test_c_matches_python(export_directory):
    output = run_command(compile_c(export_directory, "check_vectors"), ".", VECTORS_FILE_NAME, cwd=export_directory)
    assert output == f"{VECTOR_COUNT} vectors match\n"


def test_aarch64_matches_python(shader, tmp_path):
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    export_model(shader, tmp_path, target="aarch64")
    program = compile_c(tmp_path, "check_vectors", "aarch64-linux-gnu-gcc")
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    assert run_command(*emulator, program, tmp_path, tmp_path / VECTORS_FILE_NAME) == "2000 vectors match\n"


@pytest.mark.parametrize("language", ["go", "java", "c"])
@pytest.mark.parametrize("change", [{"price": 123.0}, {"binding_limit": "pace"}, {"win_probability": 2.0}])
def test_vector_checks_detect_mismatch(export_directory, tmp_path, request, language, change):
    with (export_directory / VECTORS_FILE_NAME).open(encoding="utf-8") as file:
        vector = next(vector for vector in map(json.loads, file) if vector["price"] and not vector["binding_limit"])
    lines = [json.dumps(fields, ensure_ascii=False) + "\n" for fields in (vector, vector | change)]
    (tmp_path / VECTORS_FILE_NAME).write_text("".join(lines), encoding="utf-8")
    (tmp_path / "model.snapshot").symlink_to(export_directory / "model.snapshot")
    (tmp_path / "go").mkdir()
    if language == "go":
        command = (request.getfixturevalue("go_test_program"), "-test.run=TestVectors")
    elif language == "java":
        command = (*request.getfixturevalue("java_command"), "bidshade.CheckVectors", "..")
    else:
        command = (compile_c(export_directory, "check_vectors"), "..", f"../{VECTORS_FILE_NAME}")
    result = subprocess.run(command, cwd=tmp_path / "go", capture_output=True, text=True)
    assert result.returncode == 1
    assert "line 2: " in result.stdout + result.stderr


def test_go_has_no_data_race_during_reloads(export_directory, second_snapshot):
    variables = {"BIDSHADE_TEST_SECOND_SNAPSHOT": str(second_snapshot)}
    output = run_go(export_directory, "test", "-race", "-v", "-run=Reload|Watch|Close|Invalid", **variables)
    assert "--- PASS: TestBidsDuringReloadsAndClose" in output


def test_java_reloads_during_bids(export_directory, second_snapshot, java_command):
    output = run_command(*java_command, "bidshade.CheckScorer", export_directory / "model.snapshot", second_snapshot)
    assert output == "all checks passed\n"


@pytest.fixture(scope="module")
def go_test_program(export_directory, tmp_path_factory):
    """Return the Go package's test executable, with TestFormatNumbers added."""
    directory = tmp_path_factory.mktemp("go")
    (directory / "format_test.go").write_text(GO_NUMBER_FORMATTER)
    overlay = {"Replace": {str(export_directory / "go" / "format_test.go"): str(directory / "format_test.go")}}
    (directory / "overlay.json").write_text(json.dumps(overlay))
    run_go(export_directory, "test", "-c", "-vet=off", "-overlay", directory / "overlay.json", "-o", directory / "test")
    return directory / "test"


@pytest.mark.parametrize("language", ["go", "java"])
def test_numbers_are_formatted_as_in_python(request, language):
    rng = random.Random(0)
    numbers = [0.0, -0.0, math.nan, math.inf, -math.inf, 1e23, 2e-3, 2.0**50 + 0.25, sys.float_info.max]
    numbers += [sign * 2.0**exponent for exponent in range(-1074, 1024) for sign in (1, -1)]
    numbers += struct.unpack("2000d", rng.randbytes(16_000))
    numbers += [rng.random() * 10 ** rng.randint(-9, 18) for _ in range(5_000)]
    numbers += [round(rng.uniform(-1, 1) * 10 ** rng.randint(-5, 9), rng.randint(1, 12)) for _ in range(5_000)]
    numbers += [struct.unpack("f", struct.pack("f", rng.random()))[0] for _ in range(2_000)]
    if language == "go":
        command = (request.getfixturevalue("go_test_program"), "-test.run=TestFormatNumbers")
    else:
        command = (*request.getfixturevalue("java_command"), "bidshade.FormatNumbers")
    bit_patterns = "\n".join(str(struct.unpack("q", struct.pack("d", number))[0]) for number in numbers)
    lines = run_command(*command, input=bit_patterns).splitlines()
    assert lines[: len(numbers)] == [*map(format_category, numbers)]


def test_go_sources_pass_gofmt_and_vet(export_directory):
    require_programs("gofmt")
    assert run_command("gofmt", "-l", export_directory / "go") == ""
    run_go(export_directory, "vet", "./...")


def test_go_example_runs(export_directory):
    assert EXAMPLE_OUTPUT.fullmatch(run_go(export_directory, "run", "./example", ".."))


def test_java_example_runs(export_directory, java_command):
    assert EXAMPLE_OUTPUT.fullmatch(run_command(*java_command, "Example", export_directory))


def test_c_example_runs(export_directory):
    assert EXAMPLE_OUTPUT.fullmatch(run_command(compile_c(export_directory, "example"), export_directory))


def test_python_example_runs(export_directory):
    output = run_command(sys.executable, export_directory / "python" / "example.py", export_directory)
    assert EXAMPLE_OUTPUT.fullmatch(output)
