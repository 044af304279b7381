"""Workloads whose pods cannot even be created, so that there is no Pending pod to look at."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from extender.advice.inspection import Inspection
from extender.engine.messages import clipped
from extender.kube.client import ApiError
from extender.kube.fields import Fields
from extender.kube.indexes import name_of
from extender.kube.resources import EVENTS, Resource
from extender.pods.cluster.pod import Pod, controller_of
from extender.pods.framework.findings import list_if_any
from extender.pods.scheduling.data_node_causes import NODE_NOT_READY
from extender.pods.volumes.ties import outage_of

_CONTROLLERS = {
    each.kind: each
    for each in (
        Resource("ReplicaSet", "apps/v1", "replicasets"),
        Resource("StatefulSet", "apps/v1", "statefulsets"),
        Resource("DaemonSet", "apps/v1", "daemonsets"),
        Resource("Job", "batch/v1", "jobs"),
        Resource("ReplicationController", "v1", "replicationcontrollers"),
    )
}
_MEMBER = re.compile(r"Pod (\S+) in StatefulSet")
LONGEST_REASON = 600


@dataclass(frozen=True, slots=True)
class BlockedWorkload:
    kind: str
    workload: str
    missing: int
    """How many pods it lacks."""
    cause: str
    reason: str


async def blocked_workloads(
    inspection: Inspection, namespace: str, notes: list[str]
) -> list[BlockedWorkload]:
    """Of all namespaces if none is given. What may not be read is added to `notes`."""
    found = list(_behind_dead_nodes(inspection, namespace))
    try:
        found += await _refused(inspection, namespace)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        notes.append(f"Not checked: workloads that cannot create their pods, since {error}.")
    return sorted(found, key=lambda each: (each.workload, each.kind))


def _behind_dead_nodes(inspection: Inspection, namespace: str) -> Iterator[BlockedWorkload]:
    """A StatefulSet replaces a pod only once it is gone, which a dead kubelet never confirms."""
    context = inspection.service.context
    for pod in context.pods:
        stuck = pod.deleting and pod.node and pod.owner_kind == "StatefulSet"
        if (
            stuck
            and namespace in ("", pod.namespace)
            and outage_of(pod.node, context) == "NotReady"
        ):
            reason = (
                f"{name_of(pod.key)} cannot finish terminating on {pod.node}, which is NotReady"
            )
            yield BlockedWorkload(
                "StatefulSet", pod.key.rpartition("-")[0], 1, NODE_NOT_READY, reason
            )


async def _refused(inspection: Inspection, namespace: str) -> list[BlockedWorkload]:
    """Most controllers report a refusal only in an Event, which they renew as they retry."""
    client, scope = inspection.client, f"{namespace}/"
    try:
        listed = await client.get(EVENTS.path(scope), {"fieldSelector": "reason=FailedCreate"})
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return []
        raise
    events = sorted(Fields(listed).children("items"), key=lambda each: each.text("lastTimestamp"))
    messages = {each.child("involvedObject").text("uid"): each.text("message") for each in events}
    kinds = {each.child("involvedObject").text("kind") for each in events} & _CONTROLLERS.keys()
    pods = defaultdict(list)
    for pod in inspection.service.context.pods:
        if pod.owner in messages and not pod.finished:
            pods[pod.owner].append(pod)
    found: list[BlockedWorkload] = []
    for kind in sorted(kinds):
        for workload in await list_if_any(client, _CONTROLLERS[kind].path(scope), "items"):
            found += _if_still_blocked(kind, workload, messages, pods)
    return found


def _if_still_blocked(
    kind: str, workload: Fields, messages: Mapping[str, str], pods: Mapping[str, Sequence[Pod]]
) -> Iterator[BlockedWorkload]:
    """An Event outlives its cause by up to an hour."""
    metadata = workload.child("metadata")
    uid, name = metadata.text("uid"), metadata.text("name")
    if not (message := messages.get(uid)) or metadata.has("deletionTimestamp"):
        return
    names = {name_of(pod.key) for pod in pods.get(uid, ()) if pod.live}
    member = _MEMBER.search(message)
    if (missing := _wanted(kind, workload) - len(names)) <= 0 or (member and member[1] in names):
        return
    for owner in metadata.children("ownerReferences"):
        if owner.text("kind") == "Deployment" and owner.text("uid") == controller_of(metadata):
            kind, name = "Deployment", owner.text("name")
    cause = "quota" if re.search(r"(exceeded|failed|insufficient) quota", message) else "admission"
    key = f"{metadata.text('namespace')}/{name}"
    yield BlockedWorkload(kind, key, missing, cause, clipped(message, LONGEST_REASON))


def _wanted(kind: str, workload: Fields) -> int:
    """How many pods it should have now."""
    spec, status = workload.child("spec"), workload.child("status")
    if kind == "DaemonSet":
        return status.integer("desiredNumberScheduled")
    if kind != "Job":
        return spec.integer("replicas")
    conditions = {
        c.text("type") for c in status.children("conditions") if c.text("status") == "True"
    }
    if spec.flag("suspend") or conditions & {"Complete", "Failed"}:
        return 0
    if not spec.has("completions"):  # A work queue, which starts no more pods after one success.
        return 0 if status.integer("succeeded") else spec.integer("parallelism")
    left = spec.integer("completions") - status.integer("succeeded")
    return min(spec.integer("parallelism"), left)
