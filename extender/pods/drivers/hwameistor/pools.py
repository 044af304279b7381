"""HwameiStor's pools and volumes, in the terms of any driver."""

import functools

from extender.engine.ledger import Supply
from extender.pods.drivers.hwameistor.records import DiskNode, DiskVolume, LocalVolume, StorageNode
from extender.pods.volumes.volume import FULL, READY, PlacedVolume, Pool, PoolKind

EXTENT = 4 * 2**20
"""LVM allocates in multiples of this."""

NEARLY_FULL_PERCENT = 80
"""Of a thin pool's real space. HwameiStor's node agent warns from the same figure."""
NEARLY_FULL_WEIGHT = 0.01
"""So that a large pool that is nearly full ranks below a small one that is not."""

POOL_CLASSES = ("HDD", "SSD", "NVMe")
_POOL_PREFIX = "LocalStorage_Pool"


class LvmPool(PoolKind, frozen=True, kw_only=True):
    name: str
    thin: bool

    @property
    def slots(self) -> str:
        return self.counted_in[0]


def pool_name(pool_class: str) -> str:
    return _POOL_PREFIX + pool_class


def pool_class(pool: str) -> str:
    return pool.removeprefix(_POOL_PREFIX)


@functools.cache
def lvm_pool(name: str, thin: bool) -> LvmPool:
    """Thick and thin volumes have their own bytes, and share the slots."""
    resource, label = f"{name}/{'thin' if thin else 'bytes'}", pool_class(name) + " thin" * thin
    return LvmPool(resource, label, (f"{name}/slots",), name=name, thin=thin)


@functools.cache
def disk_pool(disk_class: str) -> PoolKind:
    return PoolKind(f"{disk_class}/disks", f"{disk_class} disks", whole_disks=True)


def disk_class_of(pool: PoolKind) -> str:
    return pool.resource.removesuffix("/disks")


def rounded(size: int) -> int:
    return -(-size // EXTENT) * EXTENT


def placed_lvm_volume(volume: LocalVolume) -> PlacedVolume | None:
    pool, size = lvm_pool(volume.pool, volume.thin), rounded(volume.size)
    deleted = volume.state == "Deleted" or (volume.deleting and not volume.replica_nodes)
    if volume.dataset:
        return PlacedVolume(volume.replica_nodes, pool, size, deleted=deleted, pins_pod=False)
    if not volume.nodes:
        return None
    return PlacedVolume(
        volume.nodes,
        pool,
        size,
        confirmed=bool(volume.replica_nodes),
        deleted=deleted,
        attached=bool(volume.published_node),
        not_provisioned=volume.not_provisioned,
        growth=max(size - rounded(volume.allocated), 0) if volume.allocated else 0,
        movable=not volume.has_unfinished_copy,
    )


def placed_disk(disk: DiskVolume) -> PlacedVolume | None:
    return PlacedVolume(disk.nodes, disk_pool(disk.disk_class), disk.size) if disk.nodes else None


def lvm_pools(node: StorageNode) -> tuple[dict[PoolKind, Pool], dict[str, Supply]]:
    """Its pools, and their volume slots."""
    pools: dict[PoolKind, Pool] = {}
    slots = {}
    for name, pool in node.pools.items():
        thick, limit = lvm_pool(name, False), pool.largest_volume
        pools[thick] = Pool(pool.total_bytes, pool.free_bytes, pool.volumes, limit, node.state)
        slots[thick.slots] = Supply(pool.free_slots, pool.volumes)
        if pool.thin_free is not None:
            pools[lvm_pool(name, True)] = Pool(
                pool.thin_total,
                pool.thin_free,
                pool.thin_volumes,
                limit,
                FULL if pool.thin_percent >= 100 and node.state == READY else node.state,
                written_percent=pool.thin_percent,
                score_weight=_score_weight(pool.thin_percent),
            )
    return pools, slots


def _score_weight(written_percent: float) -> float:
    """Thin pools rank by their real space, which can run out while little is provisioned."""
    unwritten = 1 - written_percent / 100
    return unwritten * NEARLY_FULL_WEIGHT if written_percent >= NEARLY_FULL_PERCENT else unwritten


def disk_pools(node: DiskNode) -> dict[PoolKind, Pool]:
    state = READY if node.ready else "NotReady"
    return {
        disk_pool(disk_class): Pool(
            pool.total_bytes,
            sum(pool.free_disks),
            pool.volumes,
            pool.largest_disk,
            state,
            pool.free_disks,
        )
        for disk_class, pool in node.pools.items()
    }
