"""What we read of a pod, whether it comes from a verb or from the watch."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import orjson

from extender.kube.fields import FieldError, Fields
from extender.pods.claims import Preferences, preferences_of

ANNOTATION_PREFIX = "scheduling.extender/"
WAKE_ANNOTATION = f"{ANNOTATION_PREFIX}woken-at"
_NO_PREFERENCES = Preferences()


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
    preferences: Preferences
    """Read only if it has claims."""
    has_soft_wishes: bool
    node: str
    nominated_node: str
    waiting: bool
    """Pending, unbound and not being deleted."""
    unschedulable: bool
    live: bool
    """Neither finished nor being deleted."""
    deleting: bool
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    """Those under our prefix, but for the wake-up."""
    finalizers: tuple[str, ...]

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]


# Cached so that the pods of one workload share one mapping.
@functools.lru_cache(maxsize=4096)
def _shared(*items: tuple[str, str]) -> Mapping[str, str]:
    return {sys.intern(key): sys.intern(value) for key, value in items}


def read_pod(pod: Fields) -> Pod:
    metadata, spec, status = pod.child("metadata"), pod.child("spec"), pod.child("status")
    name = metadata.required_text("name")
    namespace = metadata.text("namespace") or "default"
    node = sys.intern(spec.text("nodeName"))
    phase, deleting = status.text("phase"), metadata.has("deletionTimestamp")
    waiting = phase in ("", "Pending") and not node and not deleting
    annotations = metadata.child("annotations")
    ours = (key for key in annotations.data if key.startswith(ANNOTATION_PREFIX))
    claims = _claims(spec, namespace, name)
    return Pod(
        key=f"{namespace}/{name}",
        uid=metadata.text("uid") or f"{namespace}/{name}",
        scheduler=sys.intern(spec.text("schedulerName")),
        priority=spec.integer("priority"),
        claims=claims,
        preferences=_preferences(spec) if claims else _NO_PREFERENCES,
        has_soft_wishes=waiting and _has_soft_wishes(spec),
        node=node,
        nominated_node=status.text("nominatedNodeName"),
        waiting=waiting,
        unschedulable=waiting and _unschedulable(status),
        live=not deleting and phase not in ("Succeeded", "Failed"),
        deleting=deleting,
        labels=_shared(*metadata.text_map("labels").items()),
        annotations=_shared(*((k, annotations.text(k)) for k in ours if k != WAKE_ANNOTATION)),
        finalizers=metadata.texts("finalizers"),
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


def _preferences(spec: Fields) -> Preferences:
    tolerations = [toleration.data for toleration in spec.children("tolerations")]
    try:
        return preferences_of(orjson.dumps(spec.child("affinity").data), orjson.dumps(tolerations))
    except orjson.JSONEncodeError as error:
        raise FieldError("the pod's affinity or tolerations are nested too deeply") from error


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
