"""libbidshade through ctypes, so that tests can pass it what the bindings never would."""

import ctypes
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from bidshade.budgeting.goals import GOAL_KINDS
from bidshade.core.categories import format_category
from bidshade.export.native.compiler import compile_object
from bidshade.export.native.linker import find_linker, link_library, parse_architecture
from bidshade.export.native.records import FEATURE, REQUEST, RESULT
from bidshade.export.status import Status
from bidshade.shading.inputs import AUCTION_TYPES


@cache
def build_library():
    if not shutil.which("ld"):
        pytest.skip("there is no ld on PATH")
    architecture = parse_architecture(None)
    return link_library(find_linker(architecture), compile_object(architecture))


@cache
def load_library():
    with TemporaryDirectory() as directory:
        Path(directory, "libbidshade.so").write_bytes(build_library())
        library = ctypes.CDLL(f"{directory}/libbidshade.so", use_errno=True)
    library.bidshade_get_status_message.restype = ctypes.c_char_p
    return library


def to_pointer(array):
    return ctypes.c_void_p(array.ctypes.data)


class NativeScorer:
    def __init__(self, path=None, seed=1):
        self.library, self._buffers = load_library(), []
        self.model, self.workspace = np.zeros(8, np.uint64), np.zeros(4096, np.uint64)
        self.library.bidshade_init_workspace(to_pointer(self.workspace), ctypes.c_uint64(seed))
        if path:
            assert self.open(path) == Status.OK

    def open(self, path):
        return Status(self.library.bidshade_open(to_pointer(self.model), bytes(path)))

    def close(self):
        self.library.bidshade_close(to_pointer(self.model))

    def _encode_string(self, text):
        encoded = text if isinstance(text, bytes) else format_category(text).encode()
        self._buffers.append(np.frombuffer(encoded, np.uint8))
        return self._buffers[-1].ctypes.data, len(encoded)

    def encode_request(self, fields):
        """Return a REQUEST array for the fields of a test vector. `features` may also be a list of pairs."""
        request = np.zeros(1, REQUEST)
        self.library.bidshade_init_request(to_pointer(request))
        for name, field in fields.items():
            if name in ("placement", "campaign"):
                request[name], request[f"{name}_length"] = self._encode_string(field)
            elif name == "features":
                pairs = field.items() if isinstance(field, dict) else field
                features = np.array([sum(map(self._encode_string, pair), ()) for pair in pairs], FEATURE)
                self._buffers.append(features)
                request["features"], request["feature_count"] = features.ctypes.data, len(features)
            elif isinstance(field, str):
                request[name] = 1 + GOAL_KINDS[field] if name == "goal" else AUCTION_TYPES.index(field)
            else:
                request[name] = field
        return request

    def bid(self, fields):
        request, result = self.encode_request(fields), np.ones(1, RESULT)
        status = self.library.bidshade_bid(*map(to_pointer, (self.model, self.workspace, request, result)))
        assert status == result["status"][0]
        return result.view(np.recarray)[0]

    def bid_batch(self, requests):
        encoded, results = np.concatenate([*map(self.encode_request, requests)]), np.ones(len(requests), RESULT)
        pointers = map(to_pointer, (self.model, self.workspace, encoded))
        return self.library.bidshade_bid_batch(*pointers, ctypes.c_size_t(len(requests)), to_pointer(results)), results

    def predict_win_probability(self, fields, price):
        request, probability = self.encode_request(fields), np.ones(1)
        pointers = map(to_pointer, (self.model, self.workspace, request))
        status = self.library.bidshade_predict_win_probability(
            *pointers, ctypes.c_double(price), to_pointer(probability)
        )
        return status, probability[0]
