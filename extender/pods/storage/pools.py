"""How pools and volumes appear in the ledger."""

import functools

from extender.engine.ledger import Amounts, Supply
from extender.pods.storage.hwameistor import DiskNode, DiskVolume, LocalVolume, StorageNode

EXTENT = 4 * 2**20
"""LVM allocates in multiples of this."""

POOL_CLASSES = ("HDD", "SSD", "NVMe")
_POOL_PREFIX = "LocalStorage_Pool"


def pool_name(pool_class: str) -> str:
    return _POOL_PREFIX + pool_class


def pool_class(pool: str) -> str:
    return pool.removeprefix(_POOL_PREFIX)


def space_of(pool: str, thin: bool) -> str:
    return f"{pool}/{'thin' if thin else 'bytes'}"


def disks_of(disk_class: str) -> str:
    return f"{disk_class}/disks"


def slots_of(pool: str) -> str:
    return f"{pool}/slots"


def rounded(size: int) -> int:
    return -(-size // EXTENT) * EXTENT


# Cached so that the many volumes of one size share one mapping.
@functools.lru_cache(maxsize=1024)
def amounts_of(pool: str, size: int, thin: bool) -> Amounts:
    return {space_of(pool, thin): rounded(size), slots_of(pool): 1}


def amounts_taken(volume: LocalVolume | DiskVolume) -> Amounts:
    if isinstance(volume, DiskVolume):
        return {disks_of(volume.disk_class): volume.size}
    return amounts_of(volume.pool, volume.size, volume.thin)


def supplies_of(storage: StorageNode | None, disks: DiskNode | None) -> dict[str, Supply]:
    supplies = {}
    for name, pool in storage.pools.items() if storage else ():
        supplies[space_of(name, thin=False)] = Supply(pool.free_bytes, pool.volumes)
        supplies[slots_of(name)] = Supply(pool.free_slots, pool.volumes)
        if pool.thin_free is not None:
            supplies[space_of(name, thin=True)] = Supply(pool.thin_free, pool.thin_volumes)
    for disk_class, raw in disks.pools.items() if disks else ():
        # Disks are matched one by one, so the ledger needs only to know what is listed.
        supplies[disks_of(disk_class)] = Supply(0, raw.volumes)
    return supplies
