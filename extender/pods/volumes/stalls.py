"""Claims and volumes for which we no longer keep room, and how the operator hears of them."""

from collections.abc import Sequence

from extender.kube.events import Notice
from extender.kube.resources import CLAIMS, Resource
from extender.pods.claims import Claim

STALLED = "PromiseEnded"


def stalled_claim(claim: Claim, cause: str) -> Notice:
    message = f"No room is kept for this claim: {cause}"
    return Notice(CLAIMS, claim.key, claim.uid, STALLED, message, gist=cause)


def stalled_volume(resource: Resource, name: str, uid: str) -> Notice:
    message = "No room is kept for this volume: it was not made in time, and no claim awaits it"
    return Notice(resource, name, uid, STALLED, message)


def late_replicas(claim: Claim, kept_on: Sequence[str]) -> Notice:
    message = (
        "The driver has not named the nodes for this claim's replicas. Room is "
        f"kept only on {', '.join(kept_on)}; check the driver's controller."
    )
    return Notice(CLAIMS, claim.key, claim.uid, "ReplicaHoldExpired", message)
