"""Tests of the migration of policy state from model formats 1 and 2."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bidshade import Shader
from bidshade.core.categories import hash_category, hash_feature_name
from bidshade.core.saved import read_state
from bidshade.shading.migrations import _RENAMED_STATE_FIELDS

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def read_released_state(version, policy):
    archive = STORED_DIRECTORY / f"version-{version}.zip"
    file = io.BytesIO(zipfile.Path(archive, f"models/{policy}.bidshade").read_bytes())
    return read_state(file, "shader", lambda state: state, policy)


def hash_device(category):
    with np.errstate(over="ignore"):
        return hash_category(category.encode(), 0, len(category), hash_feature_name("device"))


def predict_win_probabilities(shader, device):
    return shader.explain(shader.bid(2.1, "top", features={"device": device})).chances.tolist()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("policy", ["landscape", "logistic"])
def test_non_integer_category_is_used_after_migration(version, policy):
    state = read_released_state(version, policy)
    expected = predict_win_probabilities(Shader.from_state(state), "phone")
    keys = state.arrays["entries"]["key"]
    keys[keys == hash_device("phone")] = hash_device("0.5")

    shader = Shader.from_state(Shader.from_state(state).state())

    assert predict_win_probabilities(shader, 0.5) == expected
    assert predict_win_probabilities(shader, 0.25) != expected


@pytest.mark.parametrize("policy", ["landscape", "logistic", "particle-ts"])
def test_renamed_state_fields_keep_their_values(policy):
    state = read_released_state(2, policy)
    migrated_arrays = Shader.from_state(state).state().arrays
    for old_name, new_name in _RENAMED_STATE_FIELDS.items():
        if (expected := state.arrays.get(f"own.{old_name}")) is not None:
            unpadded = migrated_arrays[f"own.{new_name}"][tuple(map(slice, expected.shape))]
            np.testing.assert_array_equal(unpadded, expected, new_name)
