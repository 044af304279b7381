"""Pools and volumes, as any driver describes them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from extender.engine.ledger import Amounts
from extender.engine.plugins import Refusal
from extender.kube.selectors import Topology
from extender.pods.cluster.claims import Claim

READY = "Ready"
FULL = "Full"
"""A thin pool that is Ready but has no real space left. Its driver still makes volumes there."""
LARGEST_FIGURE = 2**52
"""Far above any real pool, and low enough that no sum or score overflows 64 bits."""


class PoolKind(Struct, frozen=True):
    """Each node has at most one pool of a kind."""

    resource: str
    """Its bytes, in the ledger."""
    label: str
    """For people, as in `the HDD pool`."""
    counted_in: tuple[str, ...] = ()
    """Other resources, of which each volume takes one. A rule of the driver must check them."""
    whole_disks: bool = False
    """Each volume takes a disk, so bytes do not add up. A rule of the driver must check for one."""


@dataclass(frozen=True, slots=True)
class Pool:
    """What a node reports."""

    total: int
    free: int
    listed: frozenset[str] = frozenset()
    """The volumes that `free` accounts for. Any other that we know of is deducted."""
    largest_volume: int = 0
    """0 if `total` is the only limit."""
    state: str = READY
    free_disks: tuple[int, ...] = ()
    """Their sizes, if volumes take whole disks."""
    ceiling: int = 0
    """If `total` is an estimate that can dip: the limit instead."""
    nodes: int = 1
    """How many draw on it."""
    written_percent: float | None = None
    """For a thin pool: how much of its real space is in use."""
    score_weight: float | None = None
    """A factor from 0 to 1 for the node's score. Set it for all pools of a kind, or for none."""
    in_doubt: int = 0
    """Bytes beyond `free` that may be free too, because a volume may be counted twice."""
    counted_twice: int = 0
    """The part of that which probably is, and which `total` therefore takes to be free."""
    unlimited: bool = False
    """How much it can take is not known, so it refuses nothing. Its usage only ranks it."""
    has_size: bool = True
    """False if nothing at all says how large it is, so that `free` means nothing."""

    @property
    def supply(self) -> int:
        """The bytes that the ledger may hand out."""
        return LARGEST_FIGURE - (self.total - self.free) if self.unlimited else self.free

    @property
    def limit(self) -> int:
        if self.unlimited:
            return LARGEST_FIGURE
        return self.ceiling or min(self.largest_volume or self.total, self.total)


# Cached so that the many volumes of one size share one mapping.
@functools.lru_cache(maxsize=1024)
def _amounts(pool: PoolKind, size: int) -> Amounts:
    return {pool.resource: size, **dict.fromkeys(pool.counted_in, 1)}


class ExistingVolume(Struct, frozen=True):
    claim: Claim
    name: str
    """Its volumeHandle."""
    provisioner: str
    topology: Topology | None = None
    """Its PersistentVolume's node affinity, if its driver has no other word on where it is."""


class NewVolume(Struct, frozen=True):
    """What a driver would make for a Pending claim."""

    claim: Claim
    pool: PoolKind
    size: int
    """As the driver rounds it."""
    replicas: int = 1
    scratch: int = 0
    """Bytes needed only while it is being made."""
    source_nodes: tuple[tuple[Sequence[str], Refusal], ...] = ()
    """Sets of nodes that its source confines it to, each with the refusal for the others."""
    targets: tuple[str, ...] = ()
    """The nodes that its claim confines its replicas to. If none, the driver picks any."""

    @property
    def name(self) -> str:
        return self.claim.future_volume

    @property
    def amounts(self) -> Amounts:
        return _amounts(self.pool, self.size + self.scratch)


@dataclass(frozen=True, slots=True)
class NotProvisioned:
    """The object of a volume that takes no space yet. It can outlive its claim."""

    uid: str
    created: float
    """Unix time."""


class PlacedVolume(Struct, frozen=True):
    """A volume whose object names its nodes."""

    nodes: tuple[str, ...]
    pool: PoolKind
    size: int
    confirmed: bool = True
    """False while those nodes are only requested. Its room can then still be given up."""
    deleted: bool = False
    pins_pod: bool = True
    """If not, it is a cache, which gains a copy on any node that attaches it."""
    attached: bool = False
    not_provisioned: NotProvisioned | None = None
    growth: int = 0
    """The part of `size` that an expansion has yet to allocate."""
    movable: bool = True
    """False if a migration could not be trusted to keep its data."""

    @property
    def amounts(self) -> Amounts:
        return _amounts(self.pool, self.size)
