import json
import pickle
import zipfile

import numpy as np
import pytest

from bidshade import InputError
from bidshade.core import saved

STATE = saved.State({"tick": 0.01}, {"rows": np.arange(6.0).reshape(2, 3), "keys": np.ones(2, "u8,i4")})


@pytest.fixture
def path(tmp_path):
    saved.save_state_file(tmp_path / "model.bidshade", "shader", STATE)
    return tmp_path / "model.bidshade"


def load_state(path, kind="shader"):
    return saved.load_state_file(path, kind, lambda state: state)


def is_intact(state):
    arrays_match = all(np.array_equal(state.arrays[name], array) for name, array in STATE.arrays.items())
    return arrays_match and state.settings == STATE.settings


def test_state_round_trips(path):
    assert is_intact(load_state(path))


def test_truncated_file_is_rejected_with_file_name(path):
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"model\.bidshade.*corrupt"):
            load_state(path)


def test_modified_byte_is_rejected_or_harmless(path):
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :])
        try:
            state = load_state(path)
        except InputError as error:
            assert "model.bidshade" in str(error)
        else:
            assert is_intact(state)


def test_newer_format_is_rejected_with_file_name(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", saved.FORMAT_VERSION + 1)
        saved.save_state_file(path, "shader", STATE)
    with pytest.raises(InputError, match=r"model\.bidshade.*newer.*upgrade"):
        load_state(path)


def test_wrong_kind_is_rejected_with_file_name(path):
    with pytest.raises(InputError, match=r"model\.bidshade.*contains a shader, expected a router"):
        load_state(path, "router")


def test_pickled_array_is_rejected(path):
    with zipfile.ZipFile(path, "w") as archive:
        header = {"version": 1, "kind": "shader", "settings": {}, "arrays": ["rows"]}
        archive.writestr("header.json", json.dumps(header))
        with archive.open("rows.npy", "w") as member:
            np.save(member, np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match="corrupt"):
        load_state(path)


def test_failed_save_keeps_old_file_and_removes_temporary_file(path):
    with pytest.raises(ValueError, match="pickle"):
        saved.save_state_file(path, "shader", saved.State({}, {"fine": np.zeros(9), "objects": np.array([{}])}))
    assert is_intact(load_state(path))
    assert list(path.parent.iterdir()) == [path]


def test_save_preserves_permissions_and_symlinks(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    saved.save_state_file(link, "shader", saved.State({"new": True}, {}))
    assert link.is_symlink() and load_state(path).settings == {"new": True}
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", [".", "missing/model"])
def test_unwritable_path_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="cannot write"):
        saved.save_state_file(tmp_path / name, "shader", STATE)


def test_state_keeps_the_import_path_that_released_pickles_name():
    assert pickle.loads(b"cbidshade.core.saved\nState\n.") is saved.State
