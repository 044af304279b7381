"""Pods that have a node and still cannot run, so that no scheduler reports on them."""

from collections.abc import Iterator

from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.storage import Storage


def bypassing_the_scheduler(storage: Storage) -> Iterator[tuple[Pod, Claim]]:
    """Each pod created with `nodeName`, with a claim that only a scheduler gives a node."""
    for pod in storage.context.pods:
        if not (pod.node and pod.live):
            continue
        for claim in filter(None, (storage.claims.get(use.key) for use in pod.claims)):
            storage_class = storage.classes.get(claim.storage_class)
            # Another pod with the same claim may yet be scheduled, and get it provisioned.
            has_hope = claim.volume_name or claim.selected_node or storage.waiting[claim.key]
            if storage_class and storage_class.waits_for_pod and not has_hope:
                yield pod, claim
                break


def never_provisioned(pod: Pod, claim: Claim) -> str:
    return (
        f"it has nodeName {pod.node}, so no scheduler sees it, and its claim {claim.name} "
        "(WaitForFirstConsumer) will never be provisioned"
    )
