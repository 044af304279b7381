"""Nodes as array positions, so that a rule costs one array operation instead of a loop."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
"""One flag per position in a NodeIndex."""
Values = NDArray[np.int64]
Positions = NDArray[np.intp]
Scalar = TypeVar("Scalar", bound=np.generic)

UNKNOWN = 0
"""The position shared by every name that the index has not been given."""
MOST_NODES = 100_000
"""Beyond this many, a name is no longer added merely for being offered."""
LONGEST_NAME = 253


def some(mask: Mask) -> bool:
    """`mask.any()`, without the overhead of a reduction."""
    return 1 in mask.tobytes()


def those_of(names: Sequence[str], keep: Mask) -> list[str]:
    return list(itertools.compress(names, keep.tobytes()))


def best_of(among: Mask, merits: Iterable[NDArray[Any]]) -> int:
    """Its position. Each merit breaks the ties of those before it."""
    (left,) = among.nonzero()
    for merit in merits:
        left = left[merit[left] == merit[left].max()]
    return int(left[0])


class NodeIndex:
    """Positions are never reused, so an old mask stays true for the nodes that it covers."""

    def __init__(self) -> None:
        self.names = [""]
        self._positions: dict[str, int] = {}
        self.full_columns: weakref.WeakSet[Column[Any]] = weakref.WeakSet()
        """Those that have been read since a node was last added."""

    def __len__(self) -> int:
        return len(self.names)

    def add(self, name: str) -> int:
        if name not in self._positions:
            self._positions[name] = len(self.names)
            self.names.append(name)
            while self.full_columns:
                del self.full_columns.pop().values
        return self._positions[name]

    def find(self, name: str) -> int:
        return self._positions.get(name, UNKNOWN)

    def positions(self, names: Sequence[str]) -> Positions:
        found = map(self._positions.get, names, itertools.repeat(UNKNOWN))
        return np.fromiter(found, np.intp, len(names))

    def admit(self, names: Sequence[str]) -> Positions:
        """Their positions, adding those that no watch has shown us yet."""
        positions = self.positions(names)
        if np.count_nonzero(positions) < len(positions):
            for at in np.flatnonzero(positions == UNKNOWN)[: max(MOST_NODES - len(self), 0)]:
                if len(names[at]) <= LONGEST_NAME:
                    positions[at] = self.add(names[at])
        return positions

    def known(self) -> Mask:
        mask = np.ones(len(self.names), np.bool_)
        mask[UNKNOWN] = False
        return mask

    def nowhere(self) -> Mask:
        return np.zeros(len(self.names), np.bool_)

    def only(self, names: Iterable[str]) -> Mask:
        mask = self.nowhere()
        for name in names:
            mask[self._positions.get(name, UNKNOWN)] = True
        mask[UNKNOWN] = False
        return mask


class Column(Generic[Scalar]):
    """One value per node, zero until set. It grows with the index."""

    def __init__(self, index: NodeIndex, dtype: type[Scalar]) -> None:
        self._index = index
        self._data: NDArray[Scalar] = np.zeros(0, dtype)

    @cached_property
    def values(self) -> NDArray[Scalar]:
        size = len(self._index)
        if size > len(self._data):
            self._data = np.concatenate([self._data, np.zeros(size, self._data.dtype)])
        self._index.full_columns.add(self)
        return self._data[:size]


class Candidates:
    """The nodes that a workload may choose from, in the order given."""

    def __init__(self, index: NodeIndex, names: Sequence[str]) -> None:
        self.names = names
        self._index = index
        self.positions = index.admit(names)

    def mask(self) -> Mask:
        mask = self._index.nowhere()
        mask[self.positions] = True
        return mask

    def among(self, mask: Mask) -> Sequence[str]:
        """The offered names that the mask includes."""
        chosen = mask[self.positions]
        return those_of(self.names, chosen) if 0 in chosen.tobytes() else self.names


class NodeBitset:
    """A set of nodes kept at one bit each. Nodes that join the index later count as members."""

    __slots__ = ("_absent",)

    def __init__(self, mask: Mask) -> None:
        self._absent = np.packbits(~mask).tobytes()

    def mask(self, index: NodeIndex) -> Mask:
        bits = np.frombuffer(self._absent, np.uint8)
        return ~np.unpackbits(bits, count=len(index)).view(np.bool_)
