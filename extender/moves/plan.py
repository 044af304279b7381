"""What a planner hands back: a verdict for each pod and volume, and the steps in their order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from extender.kube.quantity import format_bytes
from extender.pods.volumes.move_records import Step


@dataclass(frozen=True, slots=True)
class PodVolume:
    claim: str
    volume: str
    size: int


@dataclass(slots=True)
class PodResult:
    pod: str
    outcome: str
    node: str | None = None
    """Where it would run afterwards."""
    volumes: list[PodVolume] = field(default_factory=list)
    nodes_with_room: list[str] = field(default_factory=list)
    """For those volumes and the pod, after the steps before it."""
    causes: Sequence[Any] = ()
    """As the planner's `explain` gives them."""
    notes: list[str] = field(default_factory=list)


@dataclass(slots=True)
class VolumeResult:
    volume: str
    claim: str | None
    node: str
    size: int
    outcome: str
    to: str | None = None
    causes: Sequence[Any] = ()
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class PoolChange:
    node: str
    pool: str
    total: int
    before: int
    after: int
    """Bytes that are used or reserved."""


@dataclass(slots=True)
class Plan:
    pods: dict[str, PodResult] = field(default_factory=dict)
    volumes: dict[tuple[str, str], VolumeResult] = field(default_factory=dict)
    """By name and node."""
    steps: list[Step] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """Why the plan cannot be carried out. While there is one, no step is started."""
    notes: list[str] = field(default_factory=list)

    pools: list[PoolChange] = field(default_factory=list)
    """Only for a rebalance."""

    def copy(self) -> "Plan":
        return Plan(
            dict(self.pods), dict(self.volumes), [*self.steps], [*self.obstacles], [*self.notes]
        )


def describe(step: Step) -> str:
    pods = ", ".join(each.pod for each in step.pods)
    claims = ", ".join(f"{each.claim} ({format_bytes(each.size)})" for each in step.volumes)
    stop = f"stop {pods}, and " if pods else ""
    return {
        "evict": f"evict {pods} from {step.source}",
        "fail-over": f"fail {pods} over from {step.source} to its mirror on {step.target}",
        "migrate": f"{stop}migrate {claims} from {step.source} to {step.target}",
        "rebuild": f"give up {claims} on {step.source}, and rebuild {pods} on {step.target}",
        "make-room": f"evict {pods} from {step.source}, for the pod of {claims}",
    }[step.action]
