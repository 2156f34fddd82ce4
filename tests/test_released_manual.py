"""Run the examples of each released manual against the current code. tests/service covers wiring.md."""

import pytest
from doc_examples import RELEASE_COMMITS, read_released_file, run_examples

PAGES = ("architecture", "backtesting", "exchanges", "library", "logs", "policies", "simulation")


@pytest.mark.parametrize("release", RELEASE_COMMITS)
@pytest.mark.parametrize("path", ["README.md", *(f"docs/{page}.md" for page in PAGES)])
def test_released_manual_examples_run(path, release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(read_released_file(path, release))
