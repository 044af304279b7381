"""What is known of particular drivers: how they round, what reserves space, and how they copy."""

import enum
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from extender.pods.cluster.claims import Claim
from extender.pods.drivers.csi_capacity.volume_groups import names_one_group
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.volume import LARGEST_FIGURE

MIB, GIB = 2**20, 2**30
LINSTOR = "linstor.csi.linbit.com"
ZONE = "topology.kubernetes.io/zone"

Parameters = Mapping[str, str]
"""A StorageClass's, with keys in lower case. One that is not set reads as empty."""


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
    """How a driver treats the volumes of one StorageClass."""

    pool: tuple[str, ...] | None = None
    """Equal for classes that draw on one pool. None if that is not known."""
    rounds: Callable[[int, bool], int] = lambda size, _block: size
    thin: bool = False
    """Its volumes reserve no space, and do not move the figure."""
    meaning: Meaning = Meaning.FREE_SPACE
    shared_by: tuple[str, ...] | None = None
    """If each node's figure repeats one pool: the labels on which that pool's nodes agree."""
    replicas: int = 1
    """How many times a volume takes its size from the pool."""
    group_pattern: str = ""
    """For a thick class of OpenEBS LVM: the regular expression for its volume groups."""
    figure_scale: int = 1
    """By how much the driver has divided the pool's free space."""
    figure_age: float | None = None
    """The most seconds from a figure's measurement to its write, if it measures on demand."""
    fixed_maximum: bool = False
    """Its maximumVolumeSize is a constant, and does not mean that it overcommits."""
    clones: bool = True
    copies_grow: bool = True
    copies_keep: tuple[str, ...] = ()
    """The values of the parameters in which a copy's class has to agree with its source's."""

    def size_for(self, claim: Claim) -> int:
        return self.rounds(claim.size, bool(claim.criteria and claim.criteria.block))

    def taken(self, size: int) -> int:
        """What a volume of that rounded size takes from its pool."""
        return 0 if self.thin else min(size * self.replicas, LARGEST_FIGURE + 1)


def _up_to(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _replica_count(text: str) -> int:
    return int(text) if re.fullmatch("[1-9][0-9]?", text) else 1


def _topolvm(driver: str, parameters: Parameters) -> DriverQuirks:
    by_filesystem = {"ext4": 32 * MIB, "btrfs": 200 * MIB, "xfs": 300 * MIB}
    least = by_filesystem.get(parameters["csi.storage.k8s.io/fstype"], 0)
    device_class = (parameters[f"{driver}/device-class"],)

    def rounds(size: int, block: bool) -> int:
        """LVM then allocates in extents, of 4Mi unless the volume group was made otherwise."""
        return _up_to(max(size, 8 * MIB if block else least) or GIB, 4 * MIB)

    return DriverQuirks(device_class, rounds, figure_age=10, copies_keep=device_class)


def _openebs_rounds(size: int, _block: bool) -> int:
    return _up_to(size, GIB if size > GIB else MIB)


def _openebs_lvm(parameters: Parameters) -> DriverQuirks:
    group, thin = parameters["volgroup"], parameters["thinprovision"] == "yes"
    pattern = f"^{group}$" if group else parameters["vgpattern"]
    several = pattern and not names_one_group(pattern) and not thin
    return DriverQuirks(
        (pattern,),
        _openebs_rounds,
        thin,
        Meaning.LARGEST_OF_SEVERAL if several else Meaning.FREE_SPACE,
        group_pattern="" if thin else pattern,
        clones=False,
        copies_grow=False,
        copies_keep=(group, parameters["vgpattern"]),
    )


def _openebs_zfs(parameters: Parameters) -> DriverQuirks:
    name, pattern, asked = (parameters[key] for key in ("poolname", "poolpattern", "thinprovision"))
    thin = asked != "no" if parameters["fstype"] == "zfs" else asked == "yes"
    return DriverQuirks(
        (name.partition("/")[0], pattern),  # `tank/db` and `tank/logs` are in the one pool `tank`.
        _openebs_rounds,
        thin,
        Meaning.LARGEST_OF_SEVERAL if pattern and not name and not thin else Meaning.FREE_SPACE,
        copies_grow=False,
        copies_keep=(name, pattern),
    )


def _hostpath(parameters: Parameters) -> DriverQuirks:
    return DriverQuirks((parameters["kind"],), figure_age=2, fixed_maximum=True)


def _metal_stack(parameters: Parameters) -> DriverQuirks:
    copies = 2 if parameters["type"] == "mirror" else 1
    return DriverQuirks((), replicas=copies, figure_scale=copies, figure_age=2)


def _linstor(parameters: Parameters) -> DriverQuirks:
    """A figure sums the nodes from which its own node may use a volume, so it has all replicas."""

    def value(key: str, default: str = "") -> str:
        return parameters.get(f"{LINSTOR}/{key}", parameters.get(key, default))

    layers = value("layerlist", "drbd").lower().split()
    remote = value("allowremotevolumeaccess", str("drbd" in layers or "nvme" in layers))
    shared_by: tuple[str, ...] | None = None
    if remote.lower() in ("true", "t", "1"):
        shared_by = ()
    elif remote.count("fromSame") == 1:  # A YAML list of `fromSame: [label]`. Several can overlap.
        shared_by = tuple(re.findall(r"\w[-\w./]*", remote.partition("fromSame")[2]))
    replicas = _replica_count(value("placementcount", value("autoplace")))
    return DriverQuirks(
        (value("storagepool"), value("overprovision"), str(shared_by)),
        meaning=Meaning.FREE_SPACE if value("overprovision") else Meaning.MAYBE_THIN,
        shared_by=shared_by,
        replicas=1 if shared_by is None else replicas,
    )


def _longhorn(parameters: Parameters) -> DriverQuirks:
    """A zone's figure sums its nodes, and a zonal volume has all of its replicas there."""
    mode, engine = parameters.get("storagecapacitymode", "node"), parameters.get("dataengine", "v1")
    zonal = mode == "zone" and parameters["volumetopology"] == "zonal"
    return DriverQuirks(
        (parameters["diskselector"], parameters["nodeselector"], engine, mode),
        lambda size, _block: _up_to(max(size, 10 * MIB), 2 * MIB),
        shared_by=(ZONE,) if mode == "zone" else None,
        replicas=_replica_count(parameters["numberofreplicas"]) if zonal else 1,
    )


LOCAL_DRIVERS: Mapping[str, Callable[[Parameters], DriverQuirks]] = {
    "topolvm.io": partial(_topolvm, "topolvm.io"),
    "topolvm.cybozu.com": partial(_topolvm, "topolvm.cybozu.com"),
    "local.csi.openebs.io": _openebs_lvm,
    "zfs.csi.openebs.io": _openebs_zfs,
    "hostpath.csi.k8s.io": _hostpath,
    "lvm.csi.metal-stack.io": _metal_stack,
}
"""Their volumes stay on one node, and a copy is made beside its source."""
_KNOWN = {**LOCAL_DRIVERS, LINSTOR: _linstor, "driver.longhorn.io": _longhorn}


def quirks_of(storage_class: StorageClass) -> DriverQuirks:
    if not (read := _KNOWN.get(storage_class.provisioner)):
        return DriverQuirks()
    quirks = read(defaultdict(str, {k.lower(): v for k, v in storage_class.parameters.items()}))
    # A thin class's figure may be in other bytes than a thick one's.
    prefix = storage_class.provisioner, "thin" if quirks.thin else "thick"
    return replace(quirks, pool=(*prefix, *(quirks.pool or ())))
