"""The settings that the pod pipeline uses. Times are in seconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from extender.engine.pacing import Backoff
from extender.kube.quantity import format_bytes


@dataclass(frozen=True, slots=True)
class Headroom:
    """What each pool keeps free of new volumes: a share of it, or a size."""

    percent: Decimal = Decimal(0)
    size: int = 0

    def __bool__(self) -> bool:
        return bool(self.percent or self.size)

    def __str__(self) -> str:
        return f"{self.percent}%" if self.percent else format_bytes(self.size)

    def of(self, total: int) -> int:
        return self.size or math.ceil(total * self.percent / 100)


@dataclass(frozen=True, slots=True)
class Options:
    scheduler_names: frozenset[str]
    hold_timeout: float
    keep_place_for: float
    """0 keeps none."""
    startup_quiet: float
    backoff: Backoff
    wake_rate: float
    wake_burst: int
    max_waiting_pods: int
    providers: Mapping[str, str]
    """HOST:PORT by rule name."""
    underlay: str
    trusted_namespaces: frozenset[str]
    trust_underlay_finalizers: bool
    cluster_domain: str
    fail_open_rules: frozenset[str]
    provider_budget: float
    wait_budget: float
    """The size of the budget for all waiting."""
    call_timeout: float
    wait_for_offers: bool
    lease: str
    """`namespace/name`, or empty."""
    host: str
    max_cache_age: float
    shortlist: int
    """0 for none."""
    ignored_drivers: frozenset[str]
    """CSI drivers whose published capacity we leave to kube-scheduler, or `*`."""
    shared_pools: Sequence[Sequence[str]]
    """Groups of StorageClasses."""
    capacity_lag: float
    headroom: Headroom
    packing: bool
    """The fullest pool that fits ranks first, and not the emptiest."""
