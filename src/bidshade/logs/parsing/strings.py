"""Convert Arrow columns to strings, and escape text that a spreadsheet would evaluate as a formula."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidshade.core.categories import format_category_column

NULL_TOKENS = ["", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "-", "--", r"\n"]
_MAX_NULL_TOKEN_BYTES = max(map(len, NULL_TOKENS))
MAX_QUOTED_LENGTH = 60  # characters of a cell or header that a message quotes
_IS_NULL_TOKEN_FIRST_BYTE = np.isin(np.arange(256), [*b"Nn#<-\\"])
# Text that starts like a formula, or whose outer whitespace would be trimmed on reading.
_NEEDS_ESCAPE_PATTERN = r"(?s:'*[=+\-@\s].*|.*\s)"


def to_numpy_mask(flags: pa.Array) -> NDArray[np.bool_]:
    """Convert a Boolean array to NumPy, with False for null."""
    return (flags.fill_null(False) if flags.null_count else flags).to_numpy(zero_copy_only=False)


def is_string_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type)


def normalize_array_type(cells: pa.Array) -> pa.Array:
    """Decode dictionary arrays, and cast Arrow's string, binary and null types to `pa.string()`."""
    if pa.types.is_dictionary(cells.type):
        return normalize_array_type(cells.dictionary).take(cells.indices)
    if is_string_type(cells.type) or "binary" in str(cells.type) or pa.types.is_null(cells.type):
        return cells.cast(pa.string())
    return cells


def to_strings(cells: pa.Array) -> pa.Array:
    """Format cells as the categories of a live bid are formatted, with null for an empty string."""
    text = format_category_column(cells)
    offsets, _ = _get_string_buffers(text)
    is_empty = offsets[1:] == offsets[:-1]
    return pc.if_else(is_empty, None, text) if is_empty.any() else text


def to_categories(cells: pa.Array) -> pa.Array:
    """Apply `to_strings`, and replace NULL_TOKENS with null. NA is kept, because it is a country and region code."""
    text = to_strings(cells)
    offsets, data = _get_string_buffers(text)
    short_offsets = offsets[:-1][np.diff(offsets) <= _MAX_NULL_TOKEN_BYTES]
    if not (len(data) and _IS_NULL_TOKEN_FIRST_BYTE[data.take(short_offsets, mode="clip")].any()):
        return text
    tokens = pa.array([token for token in NULL_TOKENS if token != "na"])
    return pc.if_else(pc.is_in(pc.ascii_lower(text), tokens), None, text)


def contains_byte(text: pa.Array, byte: bytes) -> bool:
    """Return whether any cell contains `byte`. One scan of the buffer is much faster than a search per cell."""
    offsets, data = _get_string_buffers(text)
    return byte in data[offsets[0] : offsets[-1]].tobytes()


def escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to cells that start like a formula or have outer whitespace."""
    if not _may_need_escaping(text, b"'=+-@"):
        return text
    return pc.replace_substring_regex(text, f"^({_NEEDS_ESCAPE_PATTERN})$", r"'\1")


def trim_and_unescape(text: pa.Array) -> pa.Array:
    """Reverse `escape_formulas`, and trim the cells that it did not escape."""
    if not _may_need_escaping(text, b"'"):
        return text
    is_escaped = pc.match_substring_regex(text, f"^'{_NEEDS_ESCAPE_PATTERN}$")
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(text, 1), pc.ascii_trim_whitespace(text))


def _may_need_escaping(text: pa.Array, prefixes: bytes) -> bool:
    """Return False only if no cell starts with one of `prefixes` or has outer whitespace. This avoids a slow regex."""
    offsets, data = _get_string_buffers(text)
    if not len(data):
        return False
    first_bytes, last_bytes = data.take(offsets[:-1], mode="clip"), data.take(offsets[1:] - 1, mode="clip")
    return bool(min(first_bytes.min(), last_bytes.min()) <= ord(" ")) or any(
        (first_bytes == prefix).any() for prefix in prefixes
    )


def _get_string_buffers(text: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return zero-copy views of the offsets and UTF-8 bytes of a `pa.string()` array."""
    _, offsets, data = text.buffers()
    if not len(text):
        return np.zeros(1, np.int32), np.zeros(0, np.uint8)
    return np.frombuffer(offsets, np.int32, len(text) + 1, 4 * text.offset), np.frombuffer(data or b"", np.uint8)
