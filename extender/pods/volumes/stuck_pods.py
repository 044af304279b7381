"""Whether a pod's volumes keep it from running until someone steps in."""

from collections.abc import Sequence

from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.ties import outage_of, ties_of

BELONG_TO_THEIR_NODE = ("DaemonSet", "Node")
"""The kinds of owner whose pods are not missed on any other node."""


def stranded_by(pod: Pod, volumes: VolumePlugin) -> Sequence[str]:
    """The dead nodes that the pod is on, or cannot do without."""
    context = volumes.storage.context
    if not pod.claims or pod.finished:
        return ()
    if pod.node:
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


def unprovisionable_claim(pod: Pod, storage: Storage) -> Claim | None:
    """If the pod was created with `nodeName`: a claim that only a scheduler would give a node."""
    for use in pod.claims if pod.node and pod.live else ():
        claim = storage.claims.get(use.key)
        # Another pod with the same claim may yet be scheduled, and get it provisioned.
        if not claim or claim.volume_name or claim.selected_node or storage.waiting[claim.key]:
            continue
        storage_class = storage.classes.get(claim.storage_class)
        if storage_class and storage_class.waits_for_pod:
            return claim
    return None
