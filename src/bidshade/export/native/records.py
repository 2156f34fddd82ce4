"""The structs of bidshade.h as NumPy dtypes. Pointers are int64 addresses."""

import numpy as np

from bidshade.shading.policy import MAX_FEATURES
from bidshade.shading.runtime.arrays import LAYOUT_SIZE

MAX_CAMPAIGN_BYTES, MAX_STRING_BYTES = 1024, 2**20
CACHE_LINE_BYTES = 64
MAX_SCRATCH_BYTES = 24 * 1024  # with the other fields and alignment, this fits the 32 KiB of bidshade_workspace
WORKSPACE_MAGIC = int.from_bytes(b"WORKSPCE", "little")

FEATURE = np.dtype([(name, "i8") for name in ("name", "name_length", "value", "value_length")], align=True)
REQUEST = np.dtype(
    [
        *((name, "f8") for name in ("value", "floor", "current_bid", "timestamp", "pace")),
        *((name, "f8") for name in ("min_bid", "max_bid", "max_shade", "win_rate", "goal_target")),
        ("goal", "i4"), ("auction", "i4"), ("seed", "u8"),
        *((name, "i8") for name in ("placement", "placement_length", "campaign", "campaign_length")),
        ("features", "i8"), ("feature_count", "i8"),
    ],
    align=True,
)  # fmt: skip
RESULT = np.dtype([("price", "f8"), ("model_version", "u8"), ("status", "i4"), ("binding_limit", "i4")], align=True)
# `address` is that of the mapped snapshot, or 0 once closed. `policy_index` counts in the order of POLICIES.
MODEL = np.dtype([("address", "i8"), ("size", "i8"), ("policy_index", "i8")], align=True)
# It starts at the first cache line boundary in the caller's struct. The scratch of the policy comes first, as words.
WORKSPACE = np.dtype(
    [
        ("scratch", "u8", MAX_SCRATCH_BYTES // 8),
        ("feature_buffer", "u8", (2, MAX_FEATURES)), ("name_keys", "u8", MAX_FEATURES),
        ("magic", "i8"), ("rng", "u8", 1),
        # The address of this record and the model for which `layout`, `campaigns_address` and `scratch` are valid.
        ("bound_address", "i8"), ("model_address", "i8"), ("model_checksum", "i8"),
        ("campaigns_address", "i8"), ("layout", "i8", LAYOUT_SIZE),
        ("hash_words", "u4", 24),
        ("campaign_name", "u1", 3 * MAX_CAMPAIGN_BYTES + 64),  # case folding at most triples the length
    ],
    align=True,
)  # fmt: skip
