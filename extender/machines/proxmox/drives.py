"""The storages of a guest's drives, which only its configuration names."""

import re
from dataclasses import dataclass, field

from extender.kube.fields import Json

_DISK = re.compile(r"(ide|sata|scsi|virtio)\d+|rootfs")
_FIRMWARE = ("efidisk0", "tpmstate0")
_NO_VOLUME = ("", "none", "cdrom")


@dataclass(frozen=True, slots=True)
class Drives:
    storages: dict[str, str] = field(default_factory=dict)
    """By drive, disks first. A device or a path on the node has no storage's name."""
    problem: str = ""
    """Why the configuration could not be read."""

    @property
    def main_storage(self) -> str:
        return next(filter(None, self.storages.values()), "")


def read_drives(config: Json) -> Drives:
    """A drive reads `STORAGE:VOLUME,option=value`, where `file=` may precede the volume."""
    found = []
    for drive, text in config.items():
        if _DISK.fullmatch(drive) or drive in _FIRMWARE:
            parts = str(text).split(",")
            plain = (each.removeprefix("file=").removeprefix("volume=") for each in parts)
            volume = next((each for each in plain if "=" not in each), "")
            if volume not in _NO_VOLUME:
                storage = "" if volume.startswith("/") else volume.partition(":")[0]
                found.append((drive in _FIRMWARE or "media=cdrom" in parts, drive, storage))
    return Drives({drive: storage for _, drive, storage in sorted(found)})
