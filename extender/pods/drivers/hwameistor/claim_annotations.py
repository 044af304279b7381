"""The annotations on a claim from which the storage controller learns about the pod."""

from extender.pods.affinity import AffinityAndTolerations, affinity_and_tolerations
from extender.pods.claims import Claim

AFFINITY = "hwameistor.io/affinity-annotations"
TOLERATIONS = "hwameistor.io/tolerations-annotations"
SKIP = "hwameistor.io/skip-affinity-annotations"
KEYS = (AFFINITY, TOLERATIONS, SKIP)


def read(claim: Claim) -> AffinityAndTolerations:
    texts = claim.annotations
    return affinity_and_tolerations(texts.get(AFFINITY, ""), texts.get(TOLERATIONS, ""))


def are_skipped(claim: Claim) -> bool:
    return claim.annotations.get(SKIP) == "true"
