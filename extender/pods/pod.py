"""What we read of a pod, whether it comes from a verb or from the watch."""

import sys
from dataclasses import dataclass

from extender.kube.fields import Fields


@dataclass(frozen=True, slots=True)
class ClaimUse:
    key: str
    ephemeral: bool


@dataclass(frozen=True, slots=True)
class Pod:
    key: str
    uid: str
    scheduler: str
    priority: int
    claims: tuple[ClaimUse, ...]
    has_soft_wishes: bool
    node: str
    nominated_node: str
    waiting: bool
    """Pending, unbound and not being deleted."""
    unschedulable: bool


def read_pod(pod: Fields) -> Pod:
    metadata, spec, status = pod.child("metadata"), pod.child("spec"), pod.child("status")
    name = metadata.required_text("name")
    namespace = metadata.text("namespace") or "default"
    node = sys.intern(spec.text("nodeName"))
    pending = status.text("phase") in ("", "Pending")
    waiting = pending and not node and not metadata.has("deletionTimestamp")
    return Pod(
        key=f"{namespace}/{name}",
        uid=metadata.text("uid") or f"{namespace}/{name}",
        scheduler=sys.intern(spec.text("schedulerName")),
        priority=spec.integer("priority"),
        claims=_claims(spec, namespace, name),
        has_soft_wishes=waiting and _has_soft_wishes(spec),
        node=node,
        nominated_node=status.text("nominatedNodeName"),
        waiting=waiting,
        unschedulable=waiting and _unschedulable(status),
    )


def _claims(spec: Fields, namespace: str, pod_name: str) -> tuple[ClaimUse, ...]:
    uses: dict[str, ClaimUse] = {}
    for volume in spec.children("volumes"):
        if volume.has("persistentVolumeClaim"):
            name = volume.child("persistentVolumeClaim").required_text("claimName")
            uses.setdefault(name, ClaimUse(f"{namespace}/{name}", ephemeral=False))
        elif volume.has("ephemeral"):
            volume.child("ephemeral")  # Only its type matters.
            name = f"{pod_name}-{volume.required_text('name')}"
            uses[name] = ClaimUse(f"{namespace}/{name}", ephemeral=True)
    return tuple(uses.values())


def _has_soft_wishes(spec: Fields) -> bool:
    affinity = spec.child("affinity")
    return any(
        affinity.child(kind).children("preferredDuringSchedulingIgnoredDuringExecution")
        for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")
    ) or any(
        constraint.text("whenUnsatisfiable") == "ScheduleAnyway"
        for constraint in spec.children("topologySpreadConstraints")
    )


def _unschedulable(status: Fields) -> bool:
    return any(
        condition.text("type") == "PodScheduled" and condition.text("reason") == "Unschedulable"
        for condition in status.children("conditions")
    )
