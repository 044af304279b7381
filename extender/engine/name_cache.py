"""Finds thousands of names at once, several times faster than a dictionary does one by one."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from extender.engine.packed_names import PackedNames

Positions = NDArray[np.intp]
Rows = NDArray[np.uint64]
"""A name in each row, padded with zero bytes."""

WORD = 8
WIDEST = 256
"""Bytes. Kubernetes allows a node's name 253."""
SLOT_BITS = 18
_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=WIDEST // WORD, dtype=np.uint64) | 1


class NameCache:
    """Sits in front of `look_up`, which gives 0 for an unknown name and never moves a known one.

    A name's hash picks a slot, and the slot guesses its position. Every guess is checked against
    the whole name, so a collision costs only a look-up.
    """

    _rows: Rows
    """By position."""

    def __init__(self, look_up: Callable[[Sequence[str]], Positions]) -> None:
        self._look_up = look_up
        self._guesses = np.zeros(2**SLOT_BITS, np.int32)
        self._widen(WORD)

    def positions(self, names: Sequence[str]) -> Positions:
        if type(names) is not PackedNames or (rows := self._rows_of(names)) is None:
            return self._look_up(names)
        slots = _slots(rows)
        positions = self._guesses.take(slots).astype(np.intp)
        wrong = np.bitwise_or.reduce((self._rows.take(positions, axis=0) ^ rows).T.copy())
        unsure = (wrong != 0) | (positions == 0)
        if (missed := unsure.nonzero()[0]).size:
            found = positions[missed] = self._look_up(names.where(unsure))
            if (last := found[found.argmax()]) >= len(self._rows):
                self._rows = np.pad(self._rows, [(0, last), (0, 0)])
            self._rows[found] = rows[missed]
            self._guesses[slots[missed]] = found
        return positions

    def _widen(self, width: int) -> None:
        self._width = width
        self._guesses[:] = 0
        self._rows = np.zeros((1, width // WORD), np.uint64)
        self._first_bytes: Rows = (np.tri(width + 1, width, -1, np.uint8) * 255).view(np.uint64)
        """By count: a mask that keeps so many bytes of a row."""

    def _rows_of(self, names: PackedNames) -> Rows | None:
        """None if one is too long."""
        lengths = names.ends - names.starts
        if (longest := int(lengths[lengths.argmax()])) > WIDEST:
            return None
        if longest > self._width:
            self._widen(longest + -longest % WORD)
        text = names.json + bytes(self._width)
        from_each_byte = np.ndarray(len(names.json), f"V{self._width}", text, strides=(1,))
        rows: Rows = from_each_byte[names.starts].view(np.uint64).reshape(len(names), -1)
        return rows & self._first_bytes.take(lengths, axis=0)


def _slots(rows: Rows) -> Positions:
    hashes = rows @ _MULTIPLIERS[: rows.shape[1]]
    # Names count upwards, and a plain product maps such runs onto each other.
    hashes = (hashes ^ hashes >> 32) * _MULTIPLIERS[0]
    slots: Positions = (hashes >> (64 - SLOT_BITS)).view(np.intp)
    return slots
