"""Run the examples in the manual and in docstrings, and check the manual's relative links."""

import doctest
import importlib
import re

import pytest
from doc_examples import CODE_BLOCK_PATTERN, REPOSITORY_ROOT, run_examples

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
SERVER_PAGE_NAMES = {"wiring.md", "walkthrough.md"}  # other tests run these
RUNNABLE_PAGES = [
    page for page in PAGES if page.name not in SERVER_PAGE_NAMES and CODE_BLOCK_PATTERN.search(page.read_text())
]
DOCTEST_PATHS = [path for path in sorted((REPOSITORY_ROOT / "src").rglob("*.py")) if ">>> " in path.read_text()]


@pytest.mark.parametrize("page", RUNNABLE_PAGES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", DOCTEST_PATHS, ids=lambda path: path.stem)
def test_docstring_examples_pass(path):
    module = importlib.import_module(".".join(path.relative_to(REPOSITORY_ROOT / "src").with_suffix("").parts))
    failure_count, example_count = doctest.testmod(module)
    assert example_count and not failure_count
