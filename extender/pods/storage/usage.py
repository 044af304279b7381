"""Each pool's used, promised and free space."""

from collections.abc import Iterator
from dataclasses import dataclass

from extender.pods.storage import pools
from extender.pods.storage.state import StorageState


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


def usages(state: StorageState) -> Iterator[Usage]:
    def usage(node: str, pool: str, node_state: str, total: int, free: int, promised: int) -> Usage:
        return Usage(node, pool, node_state, total, total - free, promised, max(free - promised, 0))

    for name, node in state.nodes.items():
        for pool_name, pool in node.pools.items():
            label = pools.pool_class(pool_name)
            charged = sum(state.ledger.charges_on(name, pools.space_of(pool_name, thin=False)))
            yield usage(name, label, node.state, pool.total_bytes, pool.free_bytes, charged)
            if pool.thin_free is not None:
                charged = sum(state.ledger.charges_on(name, pools.space_of(pool_name, thin=True)))
                yield usage(
                    name, f"{label} thin", node.state, pool.thin_total, pool.thin_free, charged
                )
    for name, disk_node in state.disk_nodes.items():
        for disk_class, disks in disk_node.pools.items():
            # Each request takes the whole of the smallest disk that fits it.
            left = sorted(disks.free_disks)
            for size in state.ledger.charges_on(name, pools.disks_of(disk_class)):
                if disk := next((each for each in left if each >= size), 0):
                    left.remove(disk)
            free, ready = sum(disks.free_disks), "Ready" if disk_node.ready else "NotReady"
            yield usage(
                name, f"{disk_class} disks", ready, disks.total_bytes, free, free - sum(left)
            )
