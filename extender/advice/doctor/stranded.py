"""Pods that will not run until someone steps in."""

import shlex
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from extender.advice.inspection import Inspection
from extender.advice.priorities import BELONG_TO_THEIR_NODE
from extender.advice.stuck_pods import bypassing_the_scheduler, never_provisioned
from extender.engine.messages import some_of
from extender.kube.indexes import name_of
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.framework.findings import Finding, kubectl
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.ties import outage_of, ties_of


async def on_dead_nodes(inspection: Inspection) -> AsyncIterator[Finding]:
    context, by_node = inspection.service.context, defaultdict(list)
    for pod in context.pods:
        if pod.claims and not pod.finished:
            for node in _stranded_by(pod, inspection.service.volumes):
                by_node[node].append(pod.key)
    for node, keys in sorted(by_node.items()):
        message = (
            f"node {node} is {outage_of(node, context)}, and has the data of "
            f"{len(keys)} stranded pod{'s' * (len(keys) > 1)}: {some_of(sorted(keys))}"
        )
        yield Finding(message, f"extender recover {shlex.quote(node)}")


def _stranded_by(pod: Pod, volumes: VolumePlugin) -> Sequence[str]:
    """The dead nodes that the pod is on, or cannot do without."""
    context = volumes.storage.context
    if pod.node:
        # A DaemonSet's pod or a static pod belongs to its node, and is not missed elsewhere.
        if not outage_of(pod.node, context) or pod.owner_kind in BELONG_TO_THEIR_NODE:
            return ()
        lasting = {use.key for use in pod.claims if not use.ephemeral}
        return [pod.node] * any(tie.claim.key in lasting for tie in ties_of(pod, volumes))
    for tie in ties_of(pod, volumes) if pod.waiting else ():
        dead = [node for node in tie.nodes if outage_of(node, context)]
        # The check of pinned claims reports a claim that has no volume yet, and how to free it.
        pinned = tie.what == "new volume" and not context.nodes.get(tie.nodes[0])
        if len(dead) == len(tie.nodes) and not pinned:
            return dead
        # A mirror does not help while its volume is still attached to the dead node.
        if dead and pod.unschedulable and _is_attached(tie.claim, volumes.storage):
            return dead
    return ()


def _is_attached(claim: Claim, storage: Storage) -> bool:
    volume = storage.persistent_volumes.get(claim.volume_name)
    placed = storage.placed_volume(volume.handle) if volume else None
    return bool(placed and placed.attached)


async def unscheduled(inspection: Inspection) -> AsyncIterator[Finding]:
    for pod, claim in bypassing_the_scheduler(inspection.service.volumes.storage):
        message = (
            f"pod {pod.key} cannot start: {never_provisioned(pod, claim)}. "
            "Use a nodeSelector on kubernetes.io/hostname in its template, then replace it"
        )
        yield Finding(message, kubectl("delete", "pod", "-n", pod.namespace, name_of(pod.key)))
