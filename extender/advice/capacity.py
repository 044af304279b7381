"""Each pool's used, promised and free space."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import READY, Pool, PoolKind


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


@dataclass(frozen=True, slots=True)
class Total:
    pool: str
    nodes: int
    total: int
    used: int
    promised: int
    free: int
    largest_volume: int


def usages(storage: Storage) -> list[Usage]:
    owners = {claim.future_volume: claim.key for claim in storage.claims}
    owners |= {each.handle: each.claim_key for each in storage.persistent_volumes if each.claim_key}
    found = []
    for node, kind, pool in storage.pools():
        charges = storage.ledger.assumed_on(node, kind.resource)
        disks = _disks_left(pool, charges.values())
        promised = pool.free - sum(disks) if kind.whole_disks else sum(charges.values())
        free = max(pool.free - promised, 0)
        room = max(disks, default=0) if kind.whole_disks else free - storage.headroom_of(kind, pool)
        largest = (
            min(room, pool.largest_volume or room) if _takes_more(storage, node, kind, pool) else 0
        )
        promises = [
            Promised(owners.get(key.partition("/")[0], key), size)
            for key, size in sorted(charges.items())
        ]
        figures = pool.total, pool.total - pool.free, promised, free
        found.append(
            Usage(
                node,
                kind.label,
                pool.state,
                *figures,
                pool.nodes,
                max(largest, 0),
                promises,
                pool.written_percent,
            )
        )
    return sorted(found, key=lambda each: (each.node, each.pool))


def totals(pools: Iterable[Usage]) -> list[Total]:
    """A pool that nodes share counts once."""
    by_class = defaultdict(list)
    for each in pools:
        by_class[each.pool].append(each)

    def summed(rows: list[Usage], field: str) -> int:
        return int(sum(Fraction(getattr(row, field), row.shared_by) for row in rows))

    return [
        Total(
            name,
            len(rows),
            summed(rows, "total"),
            summed(rows, "used"),
            summed(rows, "promised"),
            summed(rows, "free"),
            max(row.largest_volume for row in rows),
        )
        for name, rows in sorted(by_class.items())
    ]


def _takes_more(storage: Storage, node: str, kind: PoolKind, pool: Pool) -> bool:
    slots = storage.ledger.room({"another": dict.fromkeys(kind.counted_in, 1)}, 0).values()
    at = storage.index.find(node)
    return pool.state == READY and all(each.after_assumed[at] > 0 for each in slots)


def _disks_left(pool: Pool, requests: Iterable[int]) -> list[int]:
    """Each request takes the whole of the smallest disk that fits it."""
    left = sorted(pool.free_disks)
    for size in requests:
        if disk := next((each for each in left if each >= size), 0):
            left.remove(disk)
    return left
