"""Finds hundreds of names at once, faster than a dictionary does one by one."""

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
MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=WIDEST // WORD, dtype=np.uint64) | 1
_ALL_ONES = 2**64 - 1


class NameCache:
    """Sits in front of `look_up`, which gives 0 for an unknown name and never moves a known one.

    Known names are kept in the order of their hashes. Every match is checked against the whole
    name, so a collision costs only a look-up.
    """

    _hashes: NDArray[np.uint64]
    _rows: Rows
    _positions: Positions

    def __init__(self, look_up: Callable[[Sequence[str]], Positions]) -> None:
        self._look_up = look_up
        self._widen(WORD)

    def positions(self, names: Sequence[str]) -> Positions:
        if type(names) is not PackedNames or (rows := self._rows_of(names)) is None:
            return self._look_up(names)
        hashes = rows @ MULTIPLIERS[: rows.shape[1]]
        places = self._hashes.searchsorted(hashes)
        positions, kept = self._positions.take(places), self._rows.take(places, axis=0)
        if kept.tobytes() != rows.tobytes():
            missed = (kept != rows).any(axis=1)
            positions[missed] = self._look_up(names.where(missed))
            new = (self._hashes.take(places) != hashes) & (positions != 0)
            self._keep(hashes[new], rows[new], positions[new])
        return positions

    def _keep(self, hashes: NDArray[np.uint64], rows: Rows, positions: Positions) -> None:
        if len(hashes):
            self._hashes, order = np.unique(np.append(self._hashes, hashes), return_index=True)
            self._rows = np.append(self._rows, rows, axis=0)[order]
            self._positions = np.append(self._positions, positions)[order]

    def _widen(self, width: int) -> None:
        self._width = width
        # The last entry ends every search, and matches no name, since it is not ASCII.
        self._hashes = np.full(1, _ALL_ONES, np.uint64)
        self._rows = np.full((1, width // WORD), _ALL_ONES, np.uint64)
        self._positions = np.zeros(1, np.intp)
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
