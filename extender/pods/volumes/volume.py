"""Pools and volumes, as any driver describes them."""

import functools
from dataclasses import dataclass

from extender.engine.ledger import Amounts
from extender.engine.plugins import Refusal
from extender.pods.claims import Claim

READY = "Ready"


@dataclass(frozen=True, slots=True)
class PoolKind:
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

    @property
    def limit(self) -> int:
        return min(self.largest_volume or self.total, self.total)


# Cached so that the many volumes of one size share one mapping.
@functools.lru_cache(maxsize=1024)
def _amounts(pool: PoolKind, size: int) -> Amounts:
    return {pool.resource: size, **dict.fromkeys(pool.counted_in, 1)}


@dataclass(frozen=True, slots=True)
class ExistingVolume:
    claim: Claim
    name: str
    """Its volumeHandle."""
    provisioner: str


@dataclass(frozen=True, slots=True)
class NewVolume:
    """What a driver would make for a Pending claim."""

    claim: Claim
    pool: PoolKind
    size: int
    """As the driver rounds it."""
    replicas: int = 1
    scratch: int = 0
    """Bytes needed only while it is being made."""
    source_nodes: tuple[tuple[tuple[str, ...], Refusal], ...] = ()
    """Sets of nodes that its source confines it to, each with the refusal for the others."""

    @property
    def name(self) -> str:
        return self.claim.future_volume

    @property
    def amounts(self) -> Amounts:
        return _amounts(self.pool, self.size + self.scratch)


@dataclass(frozen=True, slots=True)
class PlacedVolume:
    """A volume whose object names its nodes."""

    nodes: tuple[str, ...]
    pool: PoolKind
    size: int
    confirmed: bool = True
    """False while those nodes are only requested. Its room is then a promise, which can end."""
    deleted: bool = False
    pins_pod: bool = True

    @property
    def amounts(self) -> Amounts:
        return _amounts(self.pool, self.size)
