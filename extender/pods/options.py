"""The settings that the pod pipeline uses. Times are in seconds."""

from collections.abc import Mapping
from dataclasses import dataclass

from extender.engine.pacing import Backoff


@dataclass(frozen=True, slots=True)
class Options:
    scheduler_names: frozenset[str]
    hold_timeout: float
    startup_quiet: float
    backoff: Backoff
    wake_rate: float
    wake_burst: int
    max_waiting_pods: int
    providers: Mapping[str, str]
    """HOST:PORT by rule name."""
    underlay: str
    trusted_namespaces: frozenset[str]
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
