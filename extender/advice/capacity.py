"""Each pool's used, promised and free space."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from extender.engine.ledger import Room
from extender.engine.messages import some_of
from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.kube.store import Store
from extender.pods.cluster.nodes import Node
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.ties import outage_of
from extender.pods.volumes.usage import disks_left, pool_bytes
from extender.pods.volumes.volume import READY, PoolKind

_NODE_STATES = {"gone": "Gone", "NotReady": "NotReady"}


@dataclass(frozen=True, slots=True)
class Promised:
    to: str
    """A claim, or a volume that has none."""
    size: int


@dataclass(frozen=True, slots=True)
class Usage:
    """In bytes."""

    node: str
    pool: str
    state: str
    """The pool's own, or NotReady or Gone if its node is."""
    total: int
    used: int
    promised: int
    free: int
    shared_by: int
    """How many nodes draw on this same pool, and have the same row."""
    largest_volume: int
    """That a new claim could still get."""
    promises: list[Promised]
    written_percent: float | None
    """For a thin pool: how much of its real space is in use. Its other figures are virtual."""
    has_size: bool
    """If not, it takes any volume: `total` is what is used, `free` and `largest_volume` are 0."""


@dataclass(frozen=True, slots=True)
class Total:
    pool: str
    nodes: int
    total: int
    used: int
    promised: int
    free: int
    """In the pools that are Ready, on nodes that are up."""
    unavailable: int
    """Free space in the others."""
    largest_volume: int
    nodes_without_size: int
    """Ready nodes that take any volume, and add nothing to `free` and `largest_volume`."""


@dataclass(frozen=True, slots=True)
class LabelTotals:
    value: str | None
    """None for the nodes that lack the label, or are gone."""
    totals: list[Total]


def usages(storage: Storage) -> list[Usage]:
    owners = {claim.future_volume: claim.key for claim in storage.claims}
    owners |= {each.handle: each.claim_key for each in storage.persistent_volumes if each.claim_key}
    found = []
    slots: dict[PoolKind, list[Room]] = {}
    for node, kind, pool in storage.pools():
        charges = storage.ledger.assumed_on(node, kind.resource)
        used, promised, free = pool_bytes(kind, pool, charges.values())
        disks = disks_left(pool, charges.values())
        room = max(disks, default=0) if kind.whole_disks else free - storage.headroom_of(kind, pool)
        state = _NODE_STATES.get(outage_of(node, storage.context), pool.state)
        takes_more = state == READY and _has_slots(storage, node, kind, slots)
        largest = min(room, pool.largest_volume or room) if takes_more else 0
        promises = [
            Promised(owners.get(key.partition("/")[0], key), size)
            for key, size in sorted(charges.items())
        ]
        if twice := pool.counted_twice:
            promises.append(Promised("new volumes that the driver may not show yet", twice))
        figures = pool.total, used, promised, free
        found.append(
            Usage(
                node,
                kind.label,
                state,
                *figures,
                pool.nodes,
                max(largest, 0),
                promises,
                pool.written_percent,
                pool.has_size,
            )
        )
    return sorted(found, key=lambda each: (each.node, each.pool))


def totals(pools: Iterable[Usage]) -> list[Total]:
    by_class = defaultdict(list)
    for each in pools:
        by_class[each.pool].append(each)
    found = []
    for name, rows in sorted(by_class.items()):
        free = _summed([row for row in rows if row.state == READY], "free")
        sizes = (_summed(rows, field) for field in ("total", "used", "promised"))
        total, used, promised = sizes
        unavailable = max(_summed(rows, "free") - free, 0)
        largest = max(row.largest_volume for row in rows)
        no_size = sum(row.state == READY and not row.has_size for row in rows)
        found.append(
            Total(name, len(rows), total, used, promised, free, unavailable, largest, no_size)
        )
    return found


def label_key(given: str, nodes: Store[Node]) -> str:
    """The node label that is meant: `zone` stands for topology.kubernetes.io/zone."""
    keys = {key for node in nodes for key in node.labels}
    for key in (given, f"topology.kubernetes.io/{given}", f"kubernetes.io/{given}"):
        if key in keys:
            return key
    alike = sorted(key for key in keys if name_of(key) == given)
    if len(alike) > 1:
        raise CommandError(f"--by {given} could mean any of {some_of(alike)}")
    if not alike:
        raise CommandError(f"no node has the label {given}{suggestion(given, keys, 0.7)}")
    return alike[0]


def totals_by_label(pools: Iterable[Usage], key: str, nodes: Store[Node]) -> list[LabelTotals]:
    """A pool that nodes with different values share counts in full under each."""
    by_value = defaultdict(list)
    for each in pools:
        node = nodes.get(each.node)
        by_value[node.labels.get(key) if node else None].append(each)
    values = sorted(by_value, key=lambda value: (value is None, value))
    return [LabelTotals(value, totals(by_value[value])) for value in values]


def _summed(rows: Iterable[Usage], field: str) -> int:
    """A shared pool has a row for each of its nodes, and counts once, however few are here."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.shared_by, row.total, row.used].append(getattr(row, field))
    return sum(
        sum(sizes) * math.ceil(len(sizes) / shared_by) // len(sizes)
        for (shared_by, _, _), sizes in alike.items()
    )


def _has_slots(
    storage: Storage, node: str, kind: PoolKind, known: dict[PoolKind, list[Room]]
) -> bool:
    """Whether the pool takes one more volume. `known` keeps what was worked out for all nodes."""
    if kind not in known:
        another = {"another": dict.fromkeys(kind.counted_in, 1)}
        known[kind] = list(storage.ledger.room(another, 0).values())
    at = storage.index.find(node)
    return all(each.after_assumed[at] > 0 for each in known[kind])
