"""Volumes that have their nodes, but that the driver has not made. Their charges can end."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from extender.engine.ledger import Amounts
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume, PlacedVolume

CHARGE_LIMIT = 3
"""In holdTimeouts: how long room is kept on a chosen node for a volume that does not come."""


@dataclass(slots=True)
class Promise:
    volume: NewVolume | PlacedVolume
    amounts: Amounts
    nodes: tuple[str, ...]
    ends: float
    lapsed: bool = False
    counted: bool = False


class Promises:
    """By the name of the volume."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ledger = storage.ledger
        self._clock = storage.context.clock
        self.limit = CHARGE_LIMIT * storage.context.options.hold_timeout
        self._by_name: dict[str, Promise] = {}
        self._by_node: dict[str, dict[str, None]] = {}
        # What a withdrawn promise had left, so that naming a node again by hand renews nothing.
        self.time_left: dict[str, float] = {}
        # Those whose node someone else chose. They count only while its status has room.
        self.foreign: set[str] = set()

    def __iter__(self) -> Iterator[tuple[str, Promise]]:
        return iter(self._by_name.items())

    def get(self, name: str) -> Promise | None:
        return self._by_name.get(name)

    def make(
        self,
        name: str,
        volume: NewVolume | PlacedVolume,
        amounts: Amounts,
        nodes: tuple[str, ...],
        age: float = -math.inf,
    ) -> None:
        """It keeps the end of the one that it replaces, unless `age` makes that sooner."""
        now, earlier = self._clock(), self.withdraw(name)
        left = self.time_left.pop(name, self.limit)
        ends = min(earlier.ends if earlier else now + left, now + self.limit - age)
        promise = self._by_name[name] = Promise(volume, amounts, nodes, ends, lapsed=ends <= now)
        for node in nodes:
            self._by_node.setdefault(node, {})[name] = None
        self._count(name, promise)

    def withdraw(self, name: str) -> Promise | None:
        """Its charge is left for the caller to replace."""
        if promise := self._by_name.pop(name, None):
            if isinstance(promise.volume, NewVolume):
                self.time_left[name] = promise.ends - self._clock()
            for node in set(promise.nodes):
                del self._by_node[node][name]
                if not self._by_node[node]:
                    del self._by_node[node]
        return promise

    def recount(self, nodes: Iterable[str]) -> list[str]:
        """These have reported. Returns those that count only since then."""
        revived = []
        for name in [name for node in self._by_node.keys() & nodes for name in self._by_node[node]]:
            promise = self._by_name[name]
            counted = promise.counted
            self._count(name, promise)
            if promise.counted and not counted:
                revived.append(name)
        return revived

    def tick(self) -> None:
        now = self._clock()
        for name, promise in self._by_name.items():
            if promise.ends <= now and not promise.lapsed:
                promise.lapsed = True
                self._count(name, promise)

    def _count(self, name: str, promise: Promise) -> None:
        """Only what can be made takes room from others."""
        storage, volume = self._storage, promise.volume
        nodes = [node for node in promise.nodes if storage.could_make(volume, node)]
        if name in self.foreign:
            nodes = [at for at in nodes if storage.has_room_for(name, volume, at)]
        promise.counted = bool(nodes) and not promise.lapsed
        if promise.counted:
            self._ledger.charge(name, promise.amounts, nodes)
        else:
            self._ledger.discharge(name)
