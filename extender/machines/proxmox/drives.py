"""The storages and sizes of a guest's drives, which only its configuration has."""

import re
from collections import Counter
from dataclasses import dataclass, field

from extender.kube.fields import Json
from extender.machines.proxmox.inventory import LARGEST

_DISK = re.compile(r"(ide|sata|scsi|virtio)\d+|rootfs")
_SECONDARY = re.compile(r"efidisk0|tpmstate0|mp\d+")
_SIZE = re.compile(r"(?:^|,)size=(\d{1,20}(?:\.\d+)?)([KMGT]?)(?:,|$)")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_NO_VOLUME = ("", "none", "cdrom")


@dataclass(frozen=True, slots=True)
class Drives:
    storages: dict[str, str] = field(default_factory=dict)
    """By drive, disks first. A device or a path on the node has no storage's name."""
    sizes: dict[str, int] = field(default_factory=dict)
    """By storage: the provisioned size of its disks there. A CD-ROM is no disk."""
    problem: str = ""
    """Why the configuration could not be read."""

    @property
    def main_storage(self) -> str:
        return next(filter(None, self.storages.values()), "")


def read_drives(config: Json) -> Drives:
    """A drive reads `STORAGE:VOLUME,option=value`, where `file=` may precede the volume."""
    found, sizes = [], Counter[str]()
    for drive, text in config.items():
        if (secondary := bool(_SECONDARY.fullmatch(drive))) or _DISK.fullmatch(drive):
            parts = str(text).split(",")
            plain = (each.removeprefix("file=").removeprefix("volume=") for each in parts)
            volume = next((each for each in plain if "=" not in each), "")
            if volume not in _NO_VOLUME:
                storage = "" if volume.startswith("/") else volume.partition(":")[0]
                found.append((secondary or "media=cdrom" in parts, drive, storage))
                if storage and "media=cdrom" not in parts:
                    sizes[storage] += _size_in(str(text))
    return Drives({drive: storage for _, drive, storage in sorted(found)}, dict(sizes))


def _size_in(drive: str) -> int:
    size = _SIZE.search(drive)
    return min(int(float(size[1]) * _UNITS[size[2]]), LARGEST) if size else 0
