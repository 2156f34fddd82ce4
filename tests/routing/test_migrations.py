"""Router states of formats 1 and 2, from tests/stored/."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bidshade import Router
from bidshade.core.saved import read_state


@pytest.mark.parametrize("version", [1, 2])
def test_released_arrays_load_under_current_names(version):
    archive_path = Path(__file__).parents[1] / "stored" / f"version-{version}.zip"
    file = io.BytesIO(zipfile.Path(archive_path, "router.bidshade").read_bytes())
    state = read_state(file, "router", lambda state: state, str(archive_path))
    arrays = state.arrays
    expected = {
        "arm_statistics": arrays["evidence"],
        "quality_statistics": arrays["values"] if version == 2 else np.zeros((3, 5)),
        "policy_state": arrays["memory"] if version == 2 else np.zeros(3),
        "rng": arrays["rng"],
    }
    np.testing.assert_equal(Router.from_state(state).state().arrays, expected)
