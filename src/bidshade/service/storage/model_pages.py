"""Storage of shaders: one head record for each arm, and pages of table rows that are written only when changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidshade.core.errors import InputError
from bidshade.core.saved import FORMAT_VERSION, State
from bidshade.service.storage.records import MODEL_PREFIX, ModelHead, PackedArray, decode, encode
from bidshade.service.storage.store import StateChanges, select_by_prefix
from bidshade.shading.shader import Shader


def _format_head_key(arm: str) -> str:
    return f"{MODEL_PREFIX}{arm}/head"


def is_page_key(key: str) -> bool:
    return key.startswith(MODEL_PREFIX) and key.rpartition("/")[2].isdigit()


def parse_arm_name(key: str) -> str:
    return key.rpartition("/")[0].removeprefix(MODEL_PREFIX)


def list_stored_arms(state: Mapping[str, bytes]) -> list[str]:
    return [arm for key in state if key == _format_head_key(arm := parse_arm_name(key))]


def encode_model_changes(arm: str, shader: Shader, since: int) -> StateChanges:
    """Return the head and the pages changed since the shader's outcome count was `since`; -1 selects all pages."""
    head, pages = shader.get_changes(since)
    arrays = {
        name: PackedArray(np.lib.format.dtype_to_descr(array.dtype), array.shape, array.tobytes())
        for name, array in head.arrays.items()
    }
    changes: StateChanges = {f"{MODEL_PREFIX}{arm}/{first_row}": page for first_row, page in pages.items()}
    return changes | {_format_head_key(arm): encode(ModelHead(head.settings, arrays))}


def apply_model_changes(arm: str, shader: Shader, state: Mapping[str, bytes]) -> None:
    """Update `shader` from the head and pages of `arm` in `state`, if it has any."""
    if _format_head_key(arm) in state:
        try:
            shader.apply_changes(*_decode_head_and_pages(arm, state))
        except InputError as error:
            raise InputError(f"arm {arm!r}: {error}; rename the arm to start with a new model") from error


def is_current_format(arm: str, state: Mapping[str, bytes]) -> bool:
    """Return whether the stored model has FORMAT_VERSION. If not, loading migrates it and all pages are rewritten."""
    return decode(state[_format_head_key(arm)], type=ModelHead).settings.get("version") == FORMAT_VERSION


def load_stored_shader(arm: str, state: Mapping[str, bytes]) -> Shader | None:
    return Shader.from_changes(*_decode_head_and_pages(arm, state)) if _format_head_key(arm) in state else None


def _decode_head_and_pages(arm: str, state: Mapping[str, bytes]) -> tuple[State, dict[int, bytes]]:
    head = decode(state[_format_head_key(arm)], type=ModelHead)
    entries = select_by_prefix(state, f"{MODEL_PREFIX}{arm}/")
    pages = {int(name): page for name, page in entries.items() if name.isdigit()}
    return State(head.settings, {name: _unpack_array(array) for name, array in head.arrays.items()}), pages


def _unpack_array(array: PackedArray) -> NDArray[Any]:
    dtype = np.lib.format.descr_to_dtype(array.dtype_descriptor)
    return np.frombuffer(array.content, dtype).reshape(array.shape)
