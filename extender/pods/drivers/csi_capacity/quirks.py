"""What is known of particular drivers: how they round, what reserves space, and how they copy."""

import enum
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from extender.pods.cluster.claims import Claim
from extender.pods.drivers.csi_capacity.volume_groups import names_one_group
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.volume import LARGEST_FIGURE

MIB, GIB = 2**20, 2**30
OPENEBS_LVM, LINSTOR = "local.csi.openebs.io", "linstor.csi.linbit.com"
ZONE = "topology.kubernetes.io/zone"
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


def _lvm_pattern(parameters: Parameters) -> str:
    group = parameters.get("volgroup")
    return f"^{group}$" if group else parameters.get("vgpattern", "")


def _zfs_pool(parameters: Parameters) -> tuple[str, ...]:
    """`tank/db` and `tank/logs` are datasets of the one pool `tank`."""
    return parameters.get("poolname", "").partition("/")[0], parameters.get("poolpattern", "")


def _linstor(parameters: Parameters, key: str, default: str = "") -> str:
    return parameters.get(f"{LINSTOR}/{key}", parameters.get(key, default))


def _linstor_shared_by(parameters: Parameters) -> tuple[str, ...] | None:
    """A figure is the sum over the nodes from which its own node may use a volume."""
    layers = _linstor(parameters, "layerlist", "drbd").lower().split()
    networked = "drbd" in layers or "nvme" in layers
    policy = _linstor(parameters, "allowremotevolumeaccess", str(networked))
    if policy.lower() in ("true", "t", "1"):
        return ()
    # Else it is false, or a YAML list of `fromSame: [label, ...]`. Several can overlap.
    if policy.count("fromSame") != 1:
        return None
    return tuple(re.findall(r"\w[-\w./]*", policy.partition("fromSame")[2]))


def _linstor_copies(parameters: Parameters) -> int:
    """All the replicas come out of a figure that sums several nodes."""
    count = _linstor(parameters, "placementcount", _linstor(parameters, "autoplace"))
    shared = _linstor_shared_by(parameters) is not None
    return int(count) if shared and re.fullmatch("[1-9][0-9]?", count) else 1


def _longhorn_copies(parameters: Parameters) -> int:
    """A zone's figure sums its nodes, and a zonal volume has all of its replicas there."""
    zonal = _values("storagecapacitymode", "volumetopology")(parameters) == ("zone", "zonal")
    count = parameters.get("numberofreplicas", "")
    return int(count) if zonal and re.fullmatch("[1-9][0-9]?", count) else 1


def _mirrors(parameters: Parameters) -> int:
    return 2 if parameters.get("type") == "mirror" else 1


def _values(*keys: str) -> Callable[[Parameters], tuple[str, ...]]:
    return lambda parameters: tuple(parameters.get(key, "") for key in keys)


class Meaning(enum.Enum):
    """What a class's figure says."""

    FREE_SPACE = enum.auto()
    """Each volume takes its size from it."""
    MAYBE_THIN = enum.auto()
    """Real free space. The class does not say whether an empty volume takes any."""
    LARGEST_OF_SEVERAL = enum.auto()
    """The free space of only the emptiest of the pools that match a pattern."""


@dataclass(frozen=True, slots=True)
class DriverQuirks:
    local: bool = False
    """A copy is made beside its source."""
    rounds: Callable[[int, Parameters, bool], int] = lambda size, _parameters, _block: size
    is_thin: Callable[[Parameters], bool] = lambda _: False
    """Its volumes reserve no space, and do not move the figure."""
    pool: Callable[[Parameters], tuple[str, ...]] | None = None
    """Classes that agree on this draw on one pool. None if that is not known."""
    meaning: Callable[[Parameters], Meaning] = lambda _: Meaning.FREE_SPACE
    shared_by: Callable[[Parameters], tuple[str, ...] | None] = lambda _: None
    """If each node's figure repeats one pool: the labels on which that pool's nodes agree."""
    replicas: Callable[[Parameters], int] = lambda _: 1
    """How many times a volume takes its size from the pool."""
    figure_scale: Callable[[Parameters], int] = lambda _: 1
    """By how much the driver has divided the pool's free space."""
    figure_age: float | None = None
    """The most seconds from a figure's measurement to its write, if it measures on demand."""
    fixed_maximum: bool = False
    """Its maximumVolumeSize is a constant, and does not mean that it overcommits."""
    clones: bool = True
    copies_grow: bool = True
    copies_keep: tuple[str, ...] = ()
    """The parameters in which a copy's class has to agree with its source's."""


def _topolvm(name: str) -> DriverQuirks:
    key = f"{name}/device-class"
    return DriverQuirks(True, _topolvm_size, pool=_values(key), figure_age=10, copies_keep=(key,))


_KNOWN = {
    "topolvm.io": _topolvm("topolvm.io"),
    "topolvm.cybozu.com": _topolvm("topolvm.cybozu.com"),
    OPENEBS_LVM: DriverQuirks(
        True,
        _openebs_size,
        lambda parameters: parameters.get("thinprovision") == "yes",
        pool=lambda parameters: (_lvm_pattern(parameters),),
        meaning=lambda parameters: (
            Meaning.LARGEST_OF_SEVERAL
            if (pattern := _lvm_pattern(parameters)) and not names_one_group(pattern)
            else Meaning.FREE_SPACE
        ),
        clones=False,
        copies_grow=False,
        copies_keep=("volgroup", "vgpattern"),
    ),
    "zfs.csi.openebs.io": DriverQuirks(
        True,
        _openebs_size,
        _zfs_is_thin,
        pool=_zfs_pool,
        meaning=lambda parameters: (
            Meaning.LARGEST_OF_SEVERAL
            if parameters.get("poolpattern") and not parameters.get("poolname")
            else Meaning.FREE_SPACE
        ),
        copies_grow=False,
        copies_keep=("poolname", "poolpattern"),
    ),
    "hostpath.csi.k8s.io": DriverQuirks(
        True, pool=_values("kind"), figure_age=2, fixed_maximum=True
    ),
    "lvm.csi.metal-stack.io": DriverQuirks(
        True, pool=_values(), replicas=_mirrors, figure_scale=_mirrors, figure_age=2
    ),
    LINSTOR: DriverQuirks(
        pool=lambda parameters: (
            *(_linstor(parameters, key) for key in ("storagepool", "overprovision")),
            str(_linstor_shared_by(parameters)),
        ),
        meaning=lambda parameters: (
            Meaning.FREE_SPACE if _linstor(parameters, "overprovision") else Meaning.MAYBE_THIN
        ),
        shared_by=_linstor_shared_by,
        replicas=_linstor_copies,
    ),
    "driver.longhorn.io": DriverQuirks(
        rounds=lambda size, *_: _up_to(max(size, 10 * MIB), 2 * MIB),
        pool=lambda parameters: (
            *_values("diskselector", "nodeselector")(parameters),
            parameters.get("dataengine", "v1"),
            parameters.get("storagecapacitymode", "node"),
        ),
        shared_by=lambda parameters: (
            (ZONE,) if parameters.get("storagecapacitymode") == "zone" else None
        ),
        replicas=_longhorn_copies,
    ),
}
_UNKNOWN = DriverQuirks()


def quirks_of(provisioner: str) -> DriverQuirks:
    return _KNOWN.get(provisioner, _UNKNOWN)


def _parameters(storage_class: StorageClass) -> Parameters:
    return {key.lower(): value for key, value in storage_class.parameters.items()}


def rounded(size: int, storage_class: StorageClass, *, block: bool = False) -> int:
    return quirks_of(storage_class.provisioner).rounds(size, _parameters(storage_class), block)


def taken(size: int, storage_class: StorageClass) -> int:
    """What a volume of that rounded size takes from its pool."""
    known, parameters = quirks_of(storage_class.provisioner), _parameters(storage_class)
    size = 0 if known.is_thin(parameters) else size * known.replicas(parameters)
    return min(size, LARGEST_FIGURE + 1)


def pool_of(storage_class: StorageClass) -> tuple[str, ...] | None:
    """Equal for classes that draw on one pool. A thin class's figure may be in other bytes."""
    known, parameters = quirks_of(storage_class.provisioner), _parameters(storage_class)
    if not known.pool:
        return None
    thinness = "thin" if known.is_thin(parameters) else "thick"
    return storage_class.provisioner, thinness, *known.pool(parameters)


def meaning_of_figure(storage_class: StorageClass) -> Meaning:
    known, parameters = quirks_of(storage_class.provisioner), _parameters(storage_class)
    return Meaning.FREE_SPACE if known.is_thin(parameters) else known.meaning(parameters)


def shared_by(storage_class: StorageClass) -> tuple[str, ...] | None:
    return quirks_of(storage_class.provisioner).shared_by(_parameters(storage_class))


def figure_scale(storage_class: StorageClass) -> int:
    return quirks_of(storage_class.provisioner).figure_scale(_parameters(storage_class))


def group_pattern(storage_class: StorageClass) -> str:
    """For a thick class of OpenEBS LVM: the regular expression for its volume groups."""
    thick = storage_class.provisioner == OPENEBS_LVM and taken(1, storage_class)
    return _lvm_pattern(_parameters(storage_class)) if thick else ""


def may_copy(source: StorageClass, copy: StorageClass) -> bool:
    kept = _values(*quirks_of(copy.provisioner).copies_keep)
    return kept(_parameters(source)) == kept(_parameters(copy))


def size_for(claim: Claim, storage_class: StorageClass) -> int:
    return rounded(claim.size, storage_class, block=bool(claim.criteria and claim.criteria.block))
