"""One pool's used, reserved and free bytes, as `extender capacity` and the metrics show them."""

from collections.abc import Iterable
from typing import NamedTuple

from extender.pods.volumes.volume import Pool, PoolKind


class PoolBytes(NamedTuple):
    used: int
    reserved: int
    free: int


def pool_bytes(kind: PoolKind, pool: Pool, reservations: Iterable[int]) -> PoolBytes:
    """`reservations` are the sizes of those that the pool's own report does not include yet."""
    if kind.whole_disks:
        reserved = pool.free - sum(disks_left(pool, reservations))
    else:
        reserved = sum(reservations)
    twice = pool.counted_twice
    return PoolBytes(pool.total - pool.free - twice, reserved + twice, max(pool.free - reserved, 0))


def disks_left(pool: Pool, requests: Iterable[int]) -> list[int]:
    """Each request takes the whole of the smallest disk that fits it."""
    left = sorted(pool.free_disks)
    for size in requests:
        if disk := next((each for each in left if each >= size), 0):
            left.remove(disk)
    return left
