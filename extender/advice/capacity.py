"""Each pool's used, promised and free space."""

from dataclasses import dataclass

from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import Pool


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


def usages(storage: Storage) -> list[Usage]:
    found = []
    for node, kind, pool in storage.pools():
        charges = storage.ledger.charges_on(node, kind.resource)
        promised = _disks_taken(pool, charges) if kind.whole_disks else sum(charges)
        used, free = pool.total - pool.free, max(pool.free - promised, 0)
        found.append(Usage(node, kind.label, pool.state, pool.total, used, promised, free))
    return sorted(found, key=lambda each: (each.node, each.pool))


def _disks_taken(pool: Pool, requests: list[int]) -> int:
    """Each request takes the whole of the smallest disk that fits it."""
    left = sorted(pool.free_disks)
    for size in requests:
        if disk := next((each for each in left if each >= size), 0):
            left.remove(disk)
    return pool.free - sum(left)
