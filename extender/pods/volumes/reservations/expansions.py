"""Room for volumes that grow. Their nodes list them already, but still at the old size."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from extender.engine.ledger import Phase, Reservation
from extender.pods.volumes.reservations.phases import patience
from extender.pods.volumes.reservations.records import Outcome
from extender.pods.volumes.reservations.writer import ReservationWriter
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import PlacedVolume, PoolKind

REPORT_LIMIT = 10.0
"""Seconds for which growth that was just allocated counts on a node that does not report."""


class _Growth(NamedTuple):
    size: int
    since: float


class Expansions:
    def __init__(self, storage: Storage, writer: ReservationWriter) -> None:
        self._storage = storage
        self._writer = writer
        self._clock = storage.context.clock
        self._requested: dict[str, _Growth] = {}
        """By volume: what has yet to be allocated."""
        self._allocated: dict[tuple[str, PoolKind], _Growth] = {}
        """By node and pool: what was allocated since the node's last report."""
        self._filled = False
        storage.on_volume.append(lambda name, _existed: self._on_volume(name))
        storage.on_report.append(self._on_report)

    def rebuild(self) -> None:
        self._filled = True
        for node, kind, pool in self._storage.pools():
            if pool.listed:
                self._update_pool(node, kind)

    def _on_volume(self, name: str) -> None:
        placed, now = self._storage.placed_volume(name), self._clock()
        earlier = self._requested.pop(name, None)
        if placed and placed.growth:
            same = earlier and earlier.size == placed.growth
            self._requested[name] = earlier if earlier and same else _Growth(placed.growth, now)
        if earlier or name in self._requested:
            outcome = self._outcome(name, placed, now) if placed and placed.growth else Outcome()
            self._writer.write(f"{name}/growth", outcome, partial(self._on_volume, name))
        if not placed:
            return
        for node in placed.nodes:
            if earlier and not placed.growth and self._storage.could_make(placed, node):
                before = self._allocated.get((node, placed.pool), _Growth(0, now)).size
                self._allocated[node, placed.pool] = _Growth(before + earlier.size, now)
            listed_on = self._storage.ledger.listed_on(placed.pool.resource, name)
            if self._filled and self._storage.index.find(node) in listed_on:
                self._update_pool(node, placed.pool)

    def _outcome(self, name: str, placed: PlacedVolume, now: float) -> Outcome:
        """It counts for a while, and then for as long as a pod uses it and every node has room."""
        storage, amounts = self._storage, {placed.pool.resource: placed.growth}
        nodes = tuple(node for node in placed.nodes if storage.could_make(placed, node))
        if (ends := self._requested[name].since + patience(storage)) <= now:
            positions = storage.index.positions(placed.nodes).tolist()
            possible = all(storage.ledger.reported_fits("", amounts, at) for at in positions)
            nodes = nodes if possible and self._is_used(name, nodes) else ()
            ends = now + REPORT_LIMIT
        reservation = Reservation(Phase.ASSUMED, amounts, nodes) if nodes else None
        return Outcome(reservation, None, placed.nodes, ends)

    def _is_used(self, volume: str, nodes: Sequence[str]) -> bool:
        storage = self._storage
        claims = (each.claim_key for each in storage.persistent_volumes if each.handle == volume)
        return any(storage.users.runs_on(key, node) for key in claims for node in ("", *nodes))

    def _on_report(self, nodes: Sequence[str]) -> None:
        if self._filled and len(nodes) == 1:  # A pool that several nodes share lists no volumes.
            for key in [key for key in self._allocated if key[0] == nodes[0]]:
                del self._allocated[key]
            for kind, pool in self._storage.pools_on(nodes[0]).items():
                if pool.listed:
                    self._update_pool(nodes[0], kind)

    def _update_pool(self, node: str, kind: PoolKind) -> None:
        """Reserve by how much the listed volumes are larger than all that the report calls used.

        That needs no memory, so it holds after a restart and under an older report. But space that
        something other than a volume uses hides as much growth, so fresh growth counts in full.
        """
        storage, missing, ends = self._storage, 0, math.inf
        if (pool := storage.pools_on(node).get(kind)) and not kind.whole_disks:
            listed = filter(None, map(storage.placed_volume, pool.listed))
            sizes = (v.size - v.growth for v in listed if v.pool == kind and not v.deleted)
            missing = sum(sizes) - (pool.total - pool.free)
        fresh = self._allocated.get((node, kind))
        if fresh and fresh.since + REPORT_LIMIT > self._clock():
            missing, ends = max(missing, fresh.size), fresh.since + REPORT_LIMIT
        elif fresh:
            del self._allocated[node, kind]
        outcome = Outcome()
        if missing > 0:
            reservation = Reservation(Phase.PROVISIONED, {kind.resource: missing}, (node,))
            outcome = Outcome(reservation, None, (node,), ends)
        key = f"expanded volumes/{node}/{kind.resource}"
        self._writer.write(key, outcome, partial(self._update_pool, node, kind))
