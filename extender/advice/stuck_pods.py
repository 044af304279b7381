"""Pods that have a node and still cannot run, so that no scheduler reports on them."""

from collections.abc import Iterator

from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.stuck_pods import unprovisionable_claim


def bypassing_the_scheduler(storage: Storage) -> Iterator[tuple[Pod, Claim]]:
    """Each pod created with `nodeName`, with a claim that only a scheduler gives a node."""
    for pod in storage.context.pods:
        if claim := unprovisionable_claim(pod, storage):
            yield pod, claim


def never_provisioned(pod: Pod, claim: Claim) -> str:
    return (
        f"it has nodeName {pod.node}, so no scheduler sees it, and its claim {claim.name} "
        "(WaitForFirstConsumer) will never be provisioned"
    )
