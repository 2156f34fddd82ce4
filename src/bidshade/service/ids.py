"""Bid serial numbers, and the encryption of a bid's payload into an authenticated 64-character id."""

import binascii
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from bidshade.core.jit import kernel
from bidshade.feedback.delays import DELAY_CLASS_BOUNDS

# The bits of a serial are: 40-55, the process epoch, which identifies one start of a process; 35-39, the delay class,
# which bounds how late notices may arrive; 31-34, the phase, which changes with the traffic split; 0-30, a counter.
# Serials that differ only in the counter form a series.
EPOCH_SHIFT, EPOCH_COUNT, _DELAY_CLASS_SHIFT, SERIES_SHIFT, PHASE_COUNT = 40, 65_536, 35, 31, 16
EPOCH_PHASE_MASK = (EPOCH_COUNT - 1) << EPOCH_SHIFT | (PHASE_COUNT - 1) << SERIES_SHIFT
BID_ID_PURPOSE, ROUTE_ID_PURPOSE = None, [b"route"]  # associated data, so that one kind of id is invalid as the other

_TO_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_FROM_URL_SAFE = bytes.maketrans(b"-_+/=", b"+/!!!")  # "!" makes strict decoding reject the standard alphabet


class IdCipher:
    """Encrypts ids with AES-SIV. It needs no nonce, which would take 12 of the 48 bytes, as payloads are unique."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(key)

    def encrypt_id(self, payload: bytes, purpose: list[bytes] | None = BID_ID_PURPOSE) -> str:
        return binascii.b2a_base64(self._cipher.encrypt(payload, purpose)).translate(_TO_URL_SAFE, b"=\n").decode()

    def decrypt_id(self, id: str, purpose: list[bytes] | None = BID_ID_PURPOSE) -> bytes | None:
        """Return the payload, or None if `id` was not encrypted with this key and `purpose`."""
        try:
            padded = id.encode().translate(_FROM_URL_SAFE) + b"=" * (-len(id) % 4)
            return self._cipher.decrypt(binascii.a2b_base64(padded, strict_mode=True), purpose)
        except (InvalidTag, ValueError):
            return None


@kernel
def extract_delay_class(serial: Any) -> Any:
    """Return the delay class of a serial, or of each serial in an array."""
    return (serial >> _DELAY_CLASS_SHIFT) % len(DELAY_CLASS_BOUNDS)


@kernel
def extract_epoch_and_phase(serial: int) -> int:
    """Return the serial's epoch and phase as one index below EPOCH_COUNT * PHASE_COUNT."""
    return (serial >> EPOCH_SHIFT) % EPOCH_COUNT * PHASE_COUNT + (serial >> SERIES_SHIFT) % PHASE_COUNT


class SerialAllocator:
    """Allocates the serials of one process epoch. Serials repeat after EPOCH_COUNT process starts."""

    def __init__(self, process_epoch: int) -> None:
        self._epoch_phase_bits = self._last_phase_bits = (process_epoch % EPOCH_COUNT) << EPOCH_SHIFT
        self._next_counts = [1] * len(DELAY_CLASS_BOUNDS)

    def advance_phase(self) -> int:
        """Start a new default phase, and return the EPOCH_PHASE_MASK bits of its serials."""
        self._epoch_phase_bits = self.allocate_phase()
        return self._epoch_phase_bits

    def allocate_phase(self) -> int:
        """Return the EPOCH_PHASE_MASK bits of a new phase, without changing the default phase."""
        self._last_phase_bits = (self._last_phase_bits + (1 << SERIES_SHIFT)) & EPOCH_PHASE_MASK
        return self._last_phase_bits

    def allocate_serials(self, delay_class: int, count: int = 1, phase: int | None = None) -> int:
        """Allocate `count` consecutive serials in `phase` and return the first. The counter wraps around to 1."""
        counter = self._next_counts[delay_class]
        counter = counter if counter + count < 1 << SERIES_SHIFT else 1
        self._next_counts[delay_class] = counter + count
        return (self._epoch_phase_bits if phase is None else phase) | delay_class << _DELAY_CLASS_SHIFT | counter
