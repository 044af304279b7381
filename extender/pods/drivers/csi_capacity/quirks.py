"""What is known of particular drivers: how they round, what reserves space, and how they copy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from extender.pods.cluster.claims import Claim
from extender.pods.volumes.records import StorageClass

MIB, GIB = 2**20, 2**30
FS_TYPE = "csi.storage.k8s.io/fstype"
_TOPOLVM_LEAST = {"ext4": 32 * MIB, "btrfs": 200 * MIB, "xfs": 300 * MIB}

Parameters = Mapping[str, str]
"""With keys in lower case."""


def _up_to(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _topolvm_size(size: int, parameters: Parameters, block: bool) -> int:
    """LVM then allocates in extents, of 4Mi unless the volume group was made otherwise."""
    least = 8 * MIB if block else _TOPOLVM_LEAST.get(parameters.get(FS_TYPE, ""), 0)
    return _up_to(max(size, least) or GIB, 4 * MIB)


def _openebs_size(size: int, _parameters: Parameters, _block: bool) -> int:
    return _up_to(size, GIB if size > GIB else MIB)


def _zfs_is_thin(parameters: Parameters) -> bool:
    thin = parameters.get("thinprovision")
    return thin != "no" if parameters.get("fstype") == "zfs" else thin == "yes"


@dataclass(frozen=True, slots=True)
class DriverQuirks:
    local: bool = False
    """A copy is made beside its source."""
    rounds: Callable[[int, Parameters, bool], int] = lambda size, _parameters, _block: size
    is_thin: Callable[[Parameters], bool] = lambda _: False
    """Its volumes reserve no space, and do not move the figure."""
    pool_parameters: tuple[str, ...] | None = None
    """Classes that agree on these draw on one pool. None if that is not known."""
    clones: bool = True
    copies_grow: bool = True
    copies_stay: bool = False
    """In their source's pool."""


def _topolvm(name: str) -> DriverQuirks:
    return DriverQuirks(
        True, _topolvm_size, pool_parameters=(f"{name}/device-class",), copies_stay=True
    )


_KNOWN = {
    "topolvm.io": _topolvm("topolvm.io"),
    "topolvm.cybozu.com": _topolvm("topolvm.cybozu.com"),
    "local.csi.openebs.io": DriverQuirks(
        True,
        _openebs_size,
        lambda parameters: parameters.get("thinprovision") == "yes",
        ("volgroup", "vgpattern"),
        clones=False,
        copies_grow=False,
        copies_stay=True,
    ),
    "zfs.csi.openebs.io": DriverQuirks(
        True,
        _openebs_size,
        _zfs_is_thin,
        ("poolname", "poolpattern"),
        copies_grow=False,
        copies_stay=True,
    ),
    "hostpath.csi.k8s.io": DriverQuirks(True, pool_parameters=("kind",)),
    "lvm.csi.metal-stack.io": DriverQuirks(True, pool_parameters=()),
    "driver.longhorn.io": DriverQuirks(
        rounds=lambda size, *_: _up_to(max(size, 10 * MIB), 2 * MIB)
    ),
}


def habits_of(provisioner: str) -> DriverQuirks:
    return _KNOWN.get(provisioner) or DriverQuirks()


def _parameters(storage_class: StorageClass) -> Parameters:
    return {key.lower(): value for key, value in storage_class.parameters.items()}


def rounded(size: int, storage_class: StorageClass, *, block: bool = False) -> int:
    return habits_of(storage_class.provisioner).rounds(size, _parameters(storage_class), block)


def is_thin(storage_class: StorageClass) -> bool:
    return habits_of(storage_class.provisioner).is_thin(_parameters(storage_class))


def pool_of(storage_class: StorageClass) -> tuple[str, ...] | None:
    """The values that name its pool, if we know which do."""
    keys, given = habits_of(storage_class.provisioner).pool_parameters, _parameters(storage_class)
    return None if keys is None else tuple(given.get(key, "") for key in keys)


def size_for(claim: Claim, storage_class: StorageClass) -> int:
    return rounded(claim.size, storage_class, block=bool(claim.criteria and claim.criteria.block))
