"""What a stand-in storage node really has, and the status in which it reports that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from extender.sandbox.api import Json
from extender.sandbox.objects import new, rounded


@dataclass
class Pool:
    total: int
    volumes: dict[str, int] = field(default_factory=dict)
    """Bytes by name."""
    slots: int = 1000
    thin_size: int = 0
    thin_ratio: str = "1.0"
    thin_volumes: dict[str, int] = field(default_factory=dict)
    thin_data_percent: str = "0.00"
    thin_metadata_percent: str = "0.00"

    @property
    def free(self) -> int:
        return self.total - self.thin_size - sum(self.volumes.values())

    @property
    def names(self) -> list[str]:
        thin_pool = ["LocalStorage_ThinPool"] if self.thin_size else []
        return [*self.volumes, *thin_pool, *self.thin_volumes]

    def fits(self, size: int, thin: bool = False) -> bool:
        free = self.free
        if thin:
            free = int(self.thin_size * Decimal(self.thin_ratio)) - sum(self.thin_volumes.values())
        return rounded(size) <= min(free, self.total) and len(self.names) < self.slots

    def put(self, name: str, size: int, thin: bool = False) -> None:
        (self.thin_volumes if thin else self.volumes)[name] = rounded(size)

    def remove(self, name: str) -> bool:
        return bool(self.volumes.pop(name, None) or self.thin_volumes.pop(name, None))


@dataclass
class Disks:
    sizes: list[int]
    taken: dict[str, int] = field(default_factory=dict)
    """Each volume's place in `sizes`."""

    def smallest_for(self, size: int) -> int | None:
        free = set(range(len(self.sizes))) - set(self.taken.values())
        fitting = [at for at in free if self.sizes[at] >= size]
        return min(fitting, key=self.sizes.__getitem__, default=None)

    def remove(self, name: str) -> bool:
        return self.taken.pop(name, None) is not None


def _figures(pool_class: str, total: int, free: int, slots: int, names: list[str]) -> Json:
    return {
        "class": pool_class,
        "type": "REGULAR",
        "totalCapacityBytes": total,
        "usedCapacityBytes": total - free,
        "freeCapacityBytes": free,
        "volumeCapacityBytesLimit": total,
        "totalVolumeCount": slots,
        "usedVolumeCount": len(names),
        "freeVolumeCount": slots - len(names),
        "volumes": names,
    }


def storage_node(name: str, pools: Mapping[str, Pool], state: str = "Ready") -> Json:
    described = {}
    for pool_class, pool in pools.items():
        figures = _figures(pool_class, pool.total, pool.free, pool.slots, pool.names)
        if pool.thin_size:
            figures["thinPool"] = {
                "size": pool.thin_size,
                "overProvisionRatio": pool.thin_ratio,
                "totalProvisionedSize": sum(pool.thin_volumes.values()),
                "dataPercent": pool.thin_data_percent,
                "metadataPercent": pool.thin_metadata_percent,
                "thinVolumes": list(pool.thin_volumes),
            }
        described[f"LocalStorage_Pool{pool_class}"] = figures
    status = {"state": state, "pools": described}
    return new("LocalStorageNode", name, spec={"hostname": name}, status=status)


def disk_node(name: str, pools: Mapping[str, Disks], state: str = "Ready") -> Json:
    described = {}
    for disk_class, pool in pools.items():
        total = sum(pool.sizes)
        free = total - sum(pool.sizes[at] for at in pool.taken.values())
        disks = [
            {
                "devPath": f"/dev/stand-in-{disk_class}-{at}",
                "type": disk_class,
                "capacityBytes": size,
                "state": "InUse" if at in pool.taken.values() else "Available",
            }
            for at, size in enumerate(pool.sizes)
        ]
        figures = _figures(disk_class, total, free, len(disks), list(pool.taken))
        described[f"LocalDisk_Pool{disk_class}"] = {**figures, "disks": disks}
    status = {"state": state, "pools": described}
    return new("LocalDiskNode", name, spec={"nodeName": name}, status=status)
