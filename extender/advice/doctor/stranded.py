"""Pods that will not run until someone steps in."""

import shlex
from collections import defaultdict
from collections.abc import AsyncIterator

from extender.advice.inspection import Inspection
from extender.advice.stuck_pods import bypassing_the_scheduler, never_provisioned
from extender.engine.messages import some_of
from extender.kube.indexes import name_of
from extender.pods.framework.findings import Finding, kubectl
from extender.pods.volumes.stuck_pods import stranded_by
from extender.pods.volumes.ties import outage_of


async def on_dead_nodes(inspection: Inspection) -> AsyncIterator[Finding]:
    context, by_node = inspection.service.context, defaultdict(list)
    for pod in context.pods:
        for node in stranded_by(pod, inspection.service.volumes):
            by_node[node].append(pod.key)
    for node, keys in sorted(by_node.items()):
        message = (
            f"node {node} is {outage_of(node, context)}, and has the data of "
            f"{len(keys)} stranded pod{'s' * (len(keys) > 1)}: {some_of(sorted(keys))}"
        )
        yield Finding(message, f"extender recover {shlex.quote(node)}")


async def unscheduled(inspection: Inspection) -> AsyncIterator[Finding]:
    for pod, claim in bypassing_the_scheduler(inspection.service.volumes.storage):
        message = (
            f"pod {pod.key} cannot start: {never_provisioned(pod, claim)}. "
            "Use a nodeSelector on kubernetes.io/hostname in its template, then replace it"
        )
        yield Finding(message, kubectl("delete", "pod", "-n", pod.namespace, name_of(pod.key)))
