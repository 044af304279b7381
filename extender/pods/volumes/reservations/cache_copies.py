"""Room for a cache volume, which gains a copy on each node where a pod attaches it."""

import math
from functools import partial
from typing import NamedTuple

from extender.engine.ledger import Phase, Reservation
from extender.engine.nodes import Mask, some
from extender.pods.cluster.assumed import AssumedPod
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.reservations.records import Outcome
from extender.pods.volumes.reservations.writer import ReservationWriter
from extender.pods.volumes.storage import Storage


def copy_key(volume: str) -> str:
    """In the ledger, for a cache's next copies. Those that it has are under its own name."""
    return f"{volume}/copy"


class _Attachment(NamedTuple):
    nodes: Mask
    since: float


class CacheCopies:
    def __init__(self, storage: Storage, writer: ReservationWriter) -> None:
        self._storage = storage
        self._writer = writer
        self._context = context = storage.context
        self._expected: dict[str, dict[str, _Attachment]] = {}
        """By volume and the UID of the pod: from filter until holdTimeout after the binding."""
        context.assumed.listeners.append(self._on_assumed)
        storage.on_volume.append(lambda name, _existed: self._update(name))

    def rebuild(self) -> None:
        """A pod that was bound under the previous leader may not have attached its volume yet."""
        for pod in self._context.pods:
            if pod.node and pod.live and pod.claims:
                self._expect(pod, None)

    def _on_assumed(self, old: AssumedPod | None, new: AssumedPod | None) -> None:
        if entry := new or old:
            self._expect(entry.pod, new.nodes if new else None)

    def _expect(self, pod: Pod, nodes: Mask | None) -> None:
        """With no nodes given, only the one that the pod is bound to."""
        storage = self._storage
        for claim in storage.claims_of(pod):
            bound = storage.persistent_volumes.get(claim.volume_name)
            if not bound or not (placed := storage.placed_volume(bound.handle)) or placed.pins_pod:
                continue
            if (current := self._context.cached(pod)) and current.node and current.live:
                nodes = storage.index.only([current.node])
            by_pod = self._expected.setdefault(bound.handle, {})
            if nodes is None:
                by_pod.pop(pod.uid, None)
            else:
                by_pod[pod.uid] = _Attachment(nodes, self._context.clock())
            self._update(bound.handle)

    def _update(self, volume: str) -> None:
        if (by_pod := self._expected.pop(volume, None)) is None:
            return
        index, placed = self._storage.index, self._storage.placed_volume(volume)
        timeout, now = self._context.options.hold_timeout, self._context.clock()
        lacking = ~index.only(placed.nodes) if placed else index.nowhere()
        nodes, first, last = index.nowhere(), math.inf, -math.inf
        for uid, each in by_pod.items():
            if each.since + timeout > now and some(new := index.resized(each.nodes) & lacking):
                self._expected.setdefault(volume, {})[uid] = each
                nodes, first, last = nodes | new, min(first, each.since), max(last, each.since)
        reservation = None
        if placed and some(nodes):
            reservation = Reservation(
                Phase.TENTATIVE, placed.amounts, candidates=nodes, decided_at=last
            )
        outcome = Outcome(reservation, valid_until=first + timeout)
        self._writer.write(copy_key(volume), outcome, partial(self._update, volume))
