"""A campaign's key from its name, for callers that have neither `str.casefold` nor `hashlib`.

The result equals `hash_campaign_name(normalize_campaign_name(name))`, by which models store the goals' multipliers.
"""

import sys
from typing import Any

import numpy as np

from bidshade.core.jit import kernel, outlined_kernel

INVALID_KEY = -1
_to_int: Any = np.int64  # in a kernel, `int` would keep an unsigned type
_CHARACTERS = [*map(chr, range(min(sys.maxunicode, 0x1FFFF) + 1))]  # higher planes have no case or whitespace
_FOLDED_CHARACTERS = [character for character in _CHARACTERS if character.casefold() != character]
_FOLDED_CODE_POINTS = np.array([*map(ord, _FOLDED_CHARACTERS)], np.int32)
# The UTF-8 of each folded form, which is at most 6 bytes, as a little-endian integer.
_FOLDED_TEXTS = np.array([int.from_bytes(text.casefold().encode(), "little") for text in _FOLDED_CHARACTERS], np.int64)
_SPACE_CODE_POINTS = np.array([ord(character) for character in _CHARACTERS if character.isspace()], np.int32)

# BLAKE2s, as specified in RFC 7693.
_BLOCK_BYTES, _DIGEST_BYTES = 64, 7
_IV = np.array(
    [0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19], np.uint32
)
_SIGMA = np.array(
    [
        [int(digit, 16) for digit in permutation]
        for permutation in (
            "0123456789abcdef", "ea489fd61c02b753", "b8c052fdae367194", "7931dcbe265a40f8", "905724afe1bc683d",
            "2c6a0b834d75fe19", "c51fed4a0763928b", "db7ec13950f4862a", "6fe9b308c2d714a5", "a2847615fb9e3cd0",
        )
    ],
    np.uint8,
)  # fmt: skip


@kernel
def _find_sorted(values: Any, target: int) -> int:
    """Return the index of `target` in the ascending array `values`, or -1."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < target else (low, middle)
    return low if low < len(values) and values[low] == target else -1


@kernel
def _decode_character(text: Any, start: int) -> tuple[int, int]:
    """Return the code point at `start`, or -1 for a malformed sequence, and the index after it."""
    first_byte = _to_int(text[start])
    if first_byte < 0x80:
        return first_byte, start + 1
    length = 2 + (first_byte >= 0xE0) + (first_byte >= 0xF0)
    if not 0xC2 <= first_byte <= 0xF4 or start + length > len(text):
        return -1, start + 1
    code_point = first_byte & (0x7F >> length)
    for index in range(start + 1, start + length):
        if text[index] & 0xC0 != 0x80:
            return -1, index
        code_point = code_point << 6 | _to_int(text[index]) & 0x3F
    return code_point, start + length


@kernel
def _normalize_name(text: Any, output: Any) -> int:
    """Write `text.strip().casefold()` to `output`. Return its length, or -1 if `text` is not UTF-8."""
    start = length = stripped_length = 0
    while start < len(text):
        code_point, end = _decode_character(text, start)
        if code_point < 0:
            return -1
        is_space = not ord(" ") < code_point < 0x80 and _find_sorted(_SPACE_CODE_POINTS, code_point) >= 0
        may_fold = code_point >= 0x80 or ord("A") <= code_point <= ord("Z")
        folded_index = _find_sorted(_FOLDED_CODE_POINTS, code_point) if may_fold else -1
        if folded_index >= 0:
            folded_text = _FOLDED_TEXTS[folded_index]
            while folded_text:
                output[length], length, folded_text = folded_text & 0xFF, length + 1, folded_text >> 8
        elif length or not is_space:
            for index in range(start, end):
                output[length], length = text[index], length + 1
        start, stripped_length = end, stripped_length if is_space else length
    return stripped_length


@kernel
def _mix_words(words: Any, a: int, b: int, c: int, d: int, message_word: int, rotations: tuple[int, int]) -> None:
    """Apply one half of the RFC's function G."""
    words[a] += words[b] + message_word
    words[d] = _rotate_right(words[d] ^ words[a], rotations[0])
    words[c] += words[d]
    words[b] = _rotate_right(words[b] ^ words[c], rotations[1])


@kernel
def _rotate_right(word: Any, bit_count: int) -> int:
    return _to_int(word) >> bit_count | _to_int(word) << (32 - bit_count)


@kernel
def _read_word(message: Any, start: int) -> int:
    word = 0
    for offset in range(4):
        word |= _to_int(message[start + offset]) << 8 * offset
    return word


@kernel
def _hash_blake2s(message: Any, length: int, words: Any) -> int:
    """Return the digest of `message[:length]` as a big-endian integer. `words` holds v[0..15], then h[0..7]."""
    block_count = max((length + _BLOCK_BYTES - 1) // _BLOCK_BYTES, 1)
    for index in range(length, block_count * _BLOCK_BYTES):
        message[index] = 0
    for index in range(8):
        words[16 + index] = _IV[index]
    words[16] ^= 0x01010000 | _DIGEST_BYTES
    for block in range(block_count):
        for index in range(8):
            words[index], words[8 + index] = words[16 + index], _IV[index]
        words[12] ^= min((block + 1) * _BLOCK_BYTES, length)
        words[14] ^= 0xFFFFFFFF * (block == block_count - 1)
        for round_index in range(len(_SIGMA)):
            for step in range(8):  # four columns, then four diagonals
                a, shift = step & 3, step >> 2
                b, c, d = 4 + (a + shift & 3), 8 + (a + 2 * shift & 3), 12 + (a + 3 * shift & 3)
                for half, rotations in enumerate(((16, 12), (8, 7))):
                    start = block * _BLOCK_BYTES + 4 * _to_int(_SIGMA[round_index, 2 * step + half])
                    _mix_words(words, a, b, c, d, _read_word(message, start), rotations)
        for index in range(8):
            words[16 + index] ^= words[index] ^ words[8 + index]
    digest = 0
    for index in range(_DIGEST_BYTES):
        digest = digest << 8 | _to_int(words[16 + (index >> 2)]) >> 8 * (index & 3) & 0xFF
    return digest


@outlined_kernel
def compute_campaign_key(name: Any, name_buffer: Any, hash_words: Any) -> int:
    """Return the key of the UTF-8 `name`, or INVALID_KEY. The two buffers are those of a WORKSPACE."""
    length = _normalize_name(name, name_buffer)
    return INVALID_KEY if length < 0 else _hash_blake2s(name_buffer, length, hash_words) | 1
