"""How pools and volumes appear in the ledger."""

import functools

from extender.engine.ledger import Amounts, Supply
from extender.pods.storage.hwameistor import StorageNode

EXTENT = 4 * 2**20
"""LVM allocates in multiples of this."""

POOL_CLASSES = ("HDD", "SSD", "NVMe")
_POOL_PREFIX = "LocalStorage_Pool"


def pool_name(pool_class: str) -> str:
    return _POOL_PREFIX + pool_class


def pool_class(pool: str) -> str:
    return pool.removeprefix(_POOL_PREFIX)


def bytes_of(pool: str) -> str:
    return f"{pool}/bytes"


def slots_of(pool: str) -> str:
    return f"{pool}/slots"


def rounded(size: int) -> int:
    return -(-size // EXTENT) * EXTENT


# Cached so that the many volumes of one size share one mapping.
@functools.lru_cache(maxsize=1024)
def amounts_of(pool: str, size: int, thin: bool) -> Amounts:
    if thin:
        return {slots_of(pool): 1}
    return {bytes_of(pool): rounded(size), slots_of(pool): 1}


def supplies_of(node: StorageNode) -> dict[str, Supply]:
    supplies = {}
    for name, pool in node.pools.items():
        supplies[bytes_of(name)] = Supply(pool.free_bytes, pool.volumes)
        supplies[slots_of(name)] = Supply(pool.free_slots, pool.volumes)
    return supplies
