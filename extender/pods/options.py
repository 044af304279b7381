"""The settings that the pod pipeline uses. Times are in seconds."""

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
