"""Workloads that could lose the node with their data while one of their pods restarts."""

from collections.abc import AsyncIterator

import orjson

from extender.advice.inspection import Inspection
from extender.advice.priorities import (
    Priorities,
    has_local_data,
    read_priorities,
)
from extender.engine.messages import some_of
from extender.kube.indexes import name_of, namespace_of
from extender.pods.cluster.pod import Pod
from extender.pods.framework.findings import Finding, kubectl
from extender.pods.volumes.stuck_pods import BELONG_TO_THEIR_NODE

_WITH_A_TEMPLATE = ("StatefulSet", "Deployment", "ReplicaSet", "ReplicationController")


async def unprotected_workloads(inspection: Inspection) -> AsyncIterator[Finding]:
    """A pod without a controller is not made again, so it has no node to lose."""
    service = inspection.service
    local = [
        pod
        for pod in service.context.pods
        if pod.owner and pod.live and pod.owner_kind not in BELONG_TO_THEIR_NODE
        if has_local_data(pod, service.volumes)
    ]
    if not local:
        return
    priorities = await read_priorities(inspection.client)
    if not (workloads := sorted({_workload(p) for p in local if p.priority <= priorities.default})):
        return
    named = some_of([f"{kind} {key}" for key, kind in workloads])
    subject = "workload has" if len(workloads) == 1 else "workloads have"
    message = (
        f"{len(workloads)} {subject} local data and no raised priority: {named}. While a pod "
        "restarts, the default scheduler can give its CPU and memory to others, and it would then "
        f"wait. Give the pods {priorities.to_give}, which restarts them"
    )
    yield Finding(message, _fix(workloads, priorities), "warning")


def _workload(pod: Pod) -> tuple[str, str]:
    """Its key and kind. Controllers name their pods after themselves."""
    key = pod.key.rpartition("-")[0] if "-" in name_of(pod.key) else pod.key
    if pod.owner_kind == "ReplicaSet" and (revision := pod.labels.get("pod-template-hash")):
        return key.removesuffix(f"-{revision}"), "Deployment"
    return key, pod.owner_kind


def _fix(workloads: list[tuple[str, str]], priorities: Priorities) -> str:
    """For the first workload that can be patched. An operator's has a field of its own."""
    if priorities.hidden:
        return kubectl("get", "priorityclasses")
    name, commands = priorities.name or "local-data", []
    if not priorities.name:
        commands.append(kubectl("create", "priorityclass", name, f"--value={priorities.value}"))
    key, kind = min(workloads, key=lambda each: each[1] not in _WITH_A_TEMPLATE)
    target = ("-n", namespace_of(key), kind.lower(), name_of(key))
    if kind in _WITH_A_TEMPLATE:
        patch = {"spec": {"template": {"spec": {"priorityClassName": name}}}}
        commands.append(kubectl("patch", *target, "-p", orjson.dumps(patch).decode()))
    else:
        commands.append(kubectl("get", *target, "-o", "yaml") + "  # see what manages it")
    return " && ".join(commands)
