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
    """The position of the best of these nodes. Each merit breaks the ties of those before it."""
    (left,) = among.nonzero()
    for merit in merits:
        left = left[merit[left] == merit[left].max()]
    return int(left[0])


class NodeIndex:
    """Gives each node a position. A position is reused only after `forget_unused` has freed it."""

    def __init__(self) -> None:
        self.names = [""]
        """By position. A free one has no name."""
        self.generation = 0
        """Rises whenever a position gets a node or loses it."""
        self._positions: dict[str, int] = {}
        self._free: list[int] = []
        """The highest first."""
        self.columns: weakref.WeakSet[Column[Any]] = weakref.WeakSet()
        self.full_columns: weakref.WeakSet[Column[Any]] = weakref.WeakSet()
        """Those that have been read since the index last changed its length."""
        self.joined = Column(self, np.int64, keeps_nodes=False)
        """The generation in which each node got its position, and 0 where it is free."""

    def __len__(self) -> int:
        return len(self.names)

    def add(self, name: str) -> int:
        if name not in self._positions:
            if not self._free:
                self._free.append(len(self.names))
                self.names.append("")
                self._resize_columns()
            at = self._positions[name] = self._free.pop()
            self.generation += 1
            self.names[at], self.joined.values[at] = name, self.generation
        return self._positions[name]

    def forget_unused(self) -> None:
        """Free the position of each node for which every column has nothing but zero.

        Call it only between decisions. What outlives one must be a NodeBitset, or check `joined`.
        """
        unused = self.known()
        for column in self.columns:
            if column.keeps_nodes:
                unused &= column.values == 0
        if not some(unused):
            return
        for column in self.columns:
            column.values[unused] = 0
        for at in np.flatnonzero(unused).tolist():
            del self._positions[self.names[at]]
            self.names[at] = ""
        del self.names[max(self._positions.values(), default=UNKNOWN) + 1 :]
        self._free = [at for at in range(len(self.names) - 1, UNKNOWN, -1) if not self.names[at]]
        self.generation += 1
        self._resize_columns()

    def _resize_columns(self) -> None:
        while self.full_columns:
            del self.full_columns.pop().values

    def resized(self, mask: Mask) -> Mask:
        """An older mask at today's length. The nodes that it did not cover are left out."""
        size = len(self.names)
        return mask[:size] if len(mask) >= size else np.pad(mask, (0, size - len(mask)))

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
        known: Mask = self.joined.values > 0
        return known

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

    def __init__(self, index: NodeIndex, dtype: type[Scalar], *, keeps_nodes: bool = True) -> None:
        """`keeps_nodes` is False for a cache or a history, which is no reason to keep a node."""
        self.keeps_nodes = keeps_nodes
        index.columns.add(self)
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
        self._generation = index.generation

    def mask(self) -> Mask:
        """It also brings `positions` up to date, so call it first after an `await`."""
        if self._generation != self._index.generation:
            self.positions = self._index.admit(self.names)
            self._generation = self._index.generation
        mask = self._index.nowhere()
        mask[self.positions] = True
        return mask

    def among(self, mask: Mask) -> Sequence[str]:
        """The offered names that the mask includes."""
        chosen = mask[self.positions]
        return those_of(self.names, chosen) if 0 in chosen.tobytes() else self.names


class NodeBitset:
    """A set of nodes kept at one bit each. Nodes that join the index later count as members."""

    __slots__ = ("_absent", "_generation")

    def __init__(self, index: NodeIndex, mask: Mask) -> None:
        self._absent = np.packbits(~mask).tobytes()
        self._generation = index.generation

    def mask(self, index: NodeIndex) -> Mask:
        bits = np.frombuffer(self._absent, np.uint8)
        members = ~np.unpackbits(bits, count=len(index)).view(np.bool_)
        joined = index.joined.values
        mask: Mask = (members & (joined > 0)) | (joined > self._generation)
        return mask
