"""Pods on their way to a volume that several nodes can attach, from filter until they are bound."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from extender.engine.ledger import Hold
from extender.engine.nodes import Mask, some
from extender.engine.signals import Topic
from extender.pods.pod import Pod
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.storage import Storage


def arrivals_changed(volume: str) -> Topic:
    return ("arrivals", volume)


def copy_key(volume: str) -> str:
    """In the ledger, for a cache's next copies. Those that it has are charged under its name."""
    return f"{volume}/copy"


@dataclass(frozen=True, slots=True)
class Arrival:
    volumes: Sequence[str]
    nodes: Mask
    since: float
    binding: bool

    @property
    def position(self) -> int | None:
        """Its node's, if that is certain."""
        return int(self.nodes.argmax()) if np.count_nonzero(self.nodes) == 1 else None


class Arrivals:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._context = storage.context
        self._by_pod: dict[str, Arrival] = {}  # The oldest first.
        self._by_volume: dict[str, dict[str, Arrival]] = {}
        storage.context.pods.subscribe(self._on_pod)
        storage.on_volume.append(self._on_volume)

    def others(self, volume: str, pod: Pod) -> Iterator[Arrival]:
        return (each for uid, each in self._by_volume.get(volume, {}).items() if uid != pod.uid)

    def expect(self, pod: Pod, demand: Demand, nodes: Mask, *, binding: bool = False) -> None:
        volumes = [each.name for each in demand.new if each.replicas > 1]
        for each in demand.existing:
            placed = self._storage.placed_volume(each.name)
            if placed and (len(placed.nodes) > 1 or not placed.pins_pod):
                volumes.append(each.name)
        self.forget(pod.uid)
        if volumes and some(nodes):
            self._record(pod.uid, Arrival(volumes, nodes, self._context.clock(), binding))

    def forget(self, uid: str) -> None:
        if arrival := self._by_pod.pop(uid, None):
            for volume in set(arrival.volumes):
                del self._by_volume[volume][uid]
                if not self._by_volume[volume]:
                    del self._by_volume[volume]
                self._changed(volume)

    def tick(self) -> None:
        oldest = self._context.clock() - self._context.options.hold_timeout
        for uid in list(
            itertools.takewhile(lambda u: self._by_pod[u].since <= oldest, self._by_pod)
        ):
            self.forget(uid)

    def _record(self, uid: str, arrival: Arrival) -> None:
        self._by_pod[uid] = arrival
        for volume in arrival.volumes:
            self._by_volume.setdefault(volume, {})[uid] = arrival
            self._changed(volume)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid and new.live):
            self.forget(old.uid)
        elif new and new.node and (arrival := self._by_pod.get(new.uid)) and not arrival.binding:
            self.forget(new.uid)
            there = self._storage.index.only([new.node])
            self._record(new.uid, Arrival(arrival.volumes, there, self._context.clock(), True))

    def _on_volume(self, name: str, _was_placed: bool) -> None:
        if name in self._by_volume:
            self._changed(name)

    def _changed(self, volume: str) -> None:
        """A cache gains a copy wherever a pod attaches it, so its room is held there."""
        storage = self._storage
        self._context.signals.emit(arrivals_changed(volume))
        placed, arrivals = storage.placed_volume(volume), self._by_volume.get(volume, {})
        storage.ledger.release(copy_key(volume))
        if not placed or placed.pins_pod or not arrivals:
            return
        nodes = storage.index.nowhere()
        for each in arrivals.values():
            nodes[: len(each.nodes)] |= each.nodes
        if some(nodes := nodes & ~storage.index.only(placed.nodes)):
            since = max(each.since for each in arrivals.values())
            ends = since + self._context.options.hold_timeout
            hold = Hold(placed.amounts, nodes, frozenset(arrivals), ends, since=since)
            storage.ledger.hold(copy_key(volume), hold)
