import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

gc.set_threshold(100_000)  # the CLI's setting; it speeds up kernel compilation, which is much of the test time
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Schedule the conformance tests first, so that one worker compiles each policy and the others use its cache."""
    items.sort(key=lambda item: item.path.name != "test_conformance.py")


@pytest.fixture(scope="session")
def shared_directory():
    """Return the directory of real logs and OpenRTB samples next to the checkout, or skip if it is missing."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("the real logs and samples in ../shared are missing")
    return directory


@pytest.fixture(scope="module")
def browser():
    """Yield a headless Chromium. The scope is one module, because Playwright keeps an event loop running."""
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if executable is None:
        pytest.skip("chromium is not on PATH")
    offline_options = [
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable, args=["--disable-gpu", *offline_options])
        yield chromium
        chromium.close()
