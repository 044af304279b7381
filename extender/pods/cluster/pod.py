"""What we read of a pod, whether it comes from a verb or from the watch."""

import functools
import sys
from collections.abc import Mapping
from contextlib import suppress

import orjson
from msgspec import Struct
from msgspec.structs import replace

from extender.kube.fields import FieldError, Fields
from extender.kube.selectors import MOST_LABELS
from extender.pods.cluster.affinity import (
    PREFERRED,
    REQUIRED,
    AffinityAndTolerations,
    affinity_and_tolerations,
)
from extender.pods.cluster.interning import NOTHING, shared, shared_text
from extender.pods.cluster.pod_spec import PodSpec, read_pod_spec

ANNOTATION_PREFIX = "scheduling.extender/"
WAKE_ANNOTATION = f"{ANNOTATION_PREFIX}woken-at"
REBUILD = f"{ANNOTATION_PREFIX}rebuild"
"""On a StatefulSet's pod template: a member that starts empty gets its data from the others."""
_NOT_RULES = (WAKE_ANNOTATION, REBUILD)
_MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
_NO_FIELDS = Fields({})
_NO_AFFINITY = AffinityAndTolerations()
_NO_CONDITIONS: Mapping[str, tuple[str, str]] = {}

LONGEST_REFUSAL = 1024
MOST_CLAIMS = 256
MOST_FINALIZERS = 256
"""Of ours. Those beyond it come into view as the first are removed."""


class ClaimUse(Struct, frozen=True):
    key: str
    ephemeral: bool


class OwnerReference(Struct, frozen=True):
    api_version: str = ""
    name: str = ""


_NO_OWNER = OwnerReference()


class Pod(Struct, frozen=True):
    key: str
    uid: str
    scheduler: str
    priority: int
    claims: tuple[ClaimUse, ...]
    affinity: AffinityAndTolerations
    """Read only if it waits or has claims."""
    spec: PodSpec
    owner: str
    """The UID of its controller."""
    owner_kind: str
    """The kind of its controller. A static pod's is Node."""
    owner_ref: OwnerReference
    """Read only if it has claims."""
    keeps_apart: bool
    """Where it may run depends on where others are. Read only while it waits with claims."""
    has_soft_constraints: bool
    node: str
    nominated_node: str
    nominated_by: str
    """The field manager that wrote the nomination, if the managed fields say."""
    waiting: bool
    """Pending, unbound and not being deleted."""
    preempts: bool
    """Its preemptionPolicy allows it to. Read only while it waits."""
    attempted: bool
    """It has a PodScheduled condition, as a pod with a scheduling gate does too."""
    unschedulable: bool
    last_refusal: str
    """While it is unschedulable: kube-scheduler's message, which includes our reasons."""
    errored: bool
    """kube-scheduler's last attempt ended in an error, such as a failed write to a claim."""
    live: bool
    """Neither finished nor being deleted."""
    finished: bool
    deleting: bool
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    """Those under our prefix, but for the wake-up and the consent to a rebuild."""
    finalizers: tuple[str, ...]
    """Those that may record an underlay path."""
    conditions: Mapping[str, tuple[str, str]]
    """The reason and message of those under our prefix, by type."""
    problem: str = ""
    """Why it cannot be judged. Its claims and labels are then missing."""

    @property
    def namespace(self) -> str:
        return self.key.partition("/")[0]

    @property
    def parked(self) -> bool:
        """Whether its last refusal was one of ours that is to end soon. Those all say "yet"."""
        return " yet: " in self.last_refusal


def read_pod(pod: Fields) -> Pod:
    metadata, spec, status = pod.child("metadata"), pod.child("spec"), pod.child("status")
    name = metadata.required_text("name")
    namespace = metadata.text("namespace") or "default"
    node = sys.intern(spec.text("nodeName"))
    phase, deleting = status.text("phase"), metadata.has("deletionTimestamp")
    waiting = phase in ("", "Pending") and not node and not deleting
    nominated = status.text("nominatedNodeName")
    outcome, message = _outcome(status) if waiting else ("", "")
    finalizers = _our_finalizers(metadata)
    # Most pods have neither, and every pod is read on its way through filter.
    has_wishes = waiting and ("affinity" in spec.data or "topologySpreadConstraints" in spec.data)
    claims, problem = _claims(spec, namespace, name), ""
    if metadata.size("labels") > MOST_LABELS:
        claims, problem = (), f"it has over {MOST_LABELS:,} labels"
    elif len(claims) > MOST_CLAIMS:
        claims, problem = (), f"it has over {MOST_CLAIMS} claims"
    labels = NOTHING if problem else shared(metadata.text_map("labels"))
    owner = _controller(metadata)
    finished = phase in ("Succeeded", "Failed")
    return Pod(
        key=f"{namespace}/{name}",
        uid=metadata.text("uid") or f"{namespace}/{name}",
        scheduler=sys.intern(spec.text("schedulerName")),
        priority=spec.integer("priority"),
        claims=claims,
        affinity=_affinity(spec) if claims or waiting else _NO_AFFINITY,
        spec=read_pod_spec(spec, status, namespace, labels),
        owner=sys.intern(owner.text("uid")),
        owner_kind=sys.intern(owner.text("kind") if owner else _kind_without_owner(metadata)),
        owner_ref=_reference(owner.text("apiVersion"), owner.text("name")) if claims else _NO_OWNER,
        keeps_apart=has_wishes and bool(claims) and _keeps_apart(spec),
        has_soft_constraints=has_wishes and _has_soft_constraints(spec),
        node=node,
        nominated_node=nominated,
        nominated_by=_nominator(metadata) if nominated not in ("", node) else "",
        waiting=waiting,
        preempts=waiting and spec.text("preemptionPolicy") != "Never",
        attempted=bool(outcome),
        unschedulable=outcome == "Unschedulable",
        last_refusal=shared_text(message[:LONGEST_REFUSAL]) if outcome == "Unschedulable" else "",
        errored=outcome == "SchedulerError",
        live=not deleting and not finished,
        finished=finished,
        deleting=deleting,
        labels=labels,
        annotations=_our_annotations(metadata) if "annotations" in metadata.data else NOTHING,
        finalizers=finalizers,
        conditions=_our_conditions(status),
        problem=problem,
    )


def unreadable_pod(metadata: Fields, problem: str) -> Pod:
    """Enough of it to be refused."""
    identity = {key: metadata.text(key) for key in ("name", "namespace", "uid")}
    return replace(read_pod(Fields({"metadata": identity})), problem=problem)


def _nominator(metadata: Fields) -> str:
    with suppress(FieldError):  # Managed fields need not be usable JSON.
        for entry in metadata.children("managedFields"):
            if entry.child("fieldsV1").child("f:status").has("f:nominatedNodeName"):
                return entry.text("manager")
    return ""


def _our_annotations(metadata: Fields) -> Mapping[str, str]:
    annotations = metadata.child("annotations")
    ours = [k for k in annotations.data if k.startswith(ANNOTATION_PREFIX) and k not in _NOT_RULES]
    return shared({key: annotations.text(key) for key in ours})


def _our_finalizers(metadata: Fields) -> tuple[str, ...]:
    ours = [each for each in metadata.texts("finalizers") if "underlay" in each]
    return tuple(ours[:MOST_FINALIZERS])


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


def _affinity(spec: Fields) -> AffinityAndTolerations:
    tolerations = [toleration.data for toleration in spec.children("tolerations")]
    if not tolerations and not spec.has("affinity"):
        return _NO_AFFINITY
    try:
        return affinity_and_tolerations(
            orjson.dumps(spec.child("affinity").data), orjson.dumps(tolerations)
        )
    except orjson.JSONEncodeError as error:
        raise FieldError("the pod's affinity or tolerations are nested too deeply") from error


def controller_of(metadata: Fields) -> str:
    """Its UID."""
    return _controller(metadata).text("uid")


def _controller(metadata: Fields) -> Fields:
    owners = metadata.children("ownerReferences")
    return next((each for each in owners if each.flag("controller")), _NO_FIELDS)


def _kind_without_owner(metadata: Fields) -> str:
    return "Node" if metadata.child("annotations").has(_MIRROR_ANNOTATION) else ""


@functools.lru_cache(maxsize=4096)
def _reference(api_version: str, name: str) -> OwnerReference:
    """The pods of one controller share it."""
    return OwnerReference(api_version, name)


def _keeps_apart(spec: Fields) -> bool:
    spreading = spec.children("topologySpreadConstraints")
    return bool(spec.child("affinity").child("podAntiAffinity").children(REQUIRED)) or any(
        constraint.text("whenUnsatisfiable") == "DoNotSchedule" for constraint in spreading
    )


def _has_soft_constraints(spec: Fields) -> bool:
    affinity = spec.child("affinity")
    return any(
        affinity.child(kind).children(PREFERRED)
        for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")
    ) or any(
        constraint.text("whenUnsatisfiable") == "ScheduleAnyway"
        for constraint in spec.children("topologySpreadConstraints")
    )


def _outcome(status: Fields) -> tuple[str, str]:
    """The reason and the message of its PodScheduled condition."""
    for condition in status.children("conditions"):
        if condition.text("type") == "PodScheduled":
            return condition.text("reason"), condition.text("message")
    return "", ""


def _our_conditions(status: Fields) -> Mapping[str, tuple[str, str]]:
    ours = (
        c for c in status.children("conditions") if c.text("type").startswith(ANNOTATION_PREFIX)
    )
    return {c.text("type"): (c.text("reason"), c.text("message")) for c in ours} or _NO_CONDITIONS
