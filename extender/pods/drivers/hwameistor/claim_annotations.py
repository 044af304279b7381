"""The annotations on a claim from which the storage controller learns about the pod.

While a claim is confined, its affinity admits only the nodes that we chose for its replicas, and
the pod's real one is set aside.
"""

from collections.abc import Mapping

import orjson

from extender.engine.nodes import LONGEST_NAME
from extender.pods.cluster.affinity import (
    REQUIRED,
    AffinityAndTolerations,
    affinity_and_tolerations,
)
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.interning import NOTHING
from extender.pods.cluster.pod import ANNOTATION_PREFIX
from extender.pods.volumes.claim_writer import Changes

AFFINITY = "hwameistor.io/affinity-annotations"
TOLERATIONS = "hwameistor.io/tolerations-annotations"
SKIP = "hwameistor.io/skip-affinity-annotations"
CHOSEN = f"{ANNOTATION_PREFIX}replica-nodes"
SET_ASIDE = f"{ANNOTATION_PREFIX}pod-affinity"
KEYS = (AFFINITY, TOLERATIONS, SKIP, CHOSEN, SET_ASIDE)

HOSTNAME = "kubernetes.io/hostname"
MOST_REPLICAS = 4


def read(claim: Claim) -> AffinityAndTolerations:
    """Those of its pod, whether or not the claim is confined."""
    texts = claim.annotations
    affinity = texts.get(SET_ASIDE if is_confined(claim) else AFFINITY, "")
    return affinity_and_tolerations(affinity, texts.get(TOLERATIONS, ""))


def is_confined(claim: Claim) -> bool:
    """Either annotation says so, in case someone has removed the other."""
    return CHOSEN in claim.annotations or SET_ASIDE in claim.annotations


def are_skipped(claim: Claim) -> bool:
    return claim.annotations.get(SKIP) == "true"


def targets(claim: Claim, replicas: int) -> tuple[str, ...]:
    """The chosen nodes, unless the controller would not keep to them."""
    text = claim.annotations.get(CHOSEN, "")
    if not 0 < len(text) <= MOST_REPLICAS * (LONGEST_NAME + 1):
        return ()
    nodes = tuple(dict.fromkeys(text.split(",")))
    usable = 1 < replicas <= len(nodes) <= MOST_REPLICAS and claim.selected_node in ("", *nodes)
    return nodes if usable and not are_skipped(claim) and not claim.populated else ()


def changes(
    claim: Claim, real: AffinityAndTolerations, hostnames: Mapping[str, str] = NOTHING
) -> Changes:
    """What it takes for the claim to say this, and to admit only these nodes if any are given."""
    texts = claim.annotations
    has = affinity_and_tolerations(texts.get(AFFINITY, ""), texts.get(TOLERATIONS, ""))
    values = [
        (AFFINITY, _admitting(hostnames) if hostnames else real.affinity, has.affinity),
        (TOLERATIONS, real.tolerations, has.tolerations),
        (CHOSEN, ",".join(hostnames) or None, texts.get(CHOSEN)),
        (SET_ASIDE, (real.affinity or "{}") if hostnames else None, texts.get(SET_ASIDE)),
    ]
    return {key: new or None for key, new, old in values if new != old}


def _admitting(hostnames: Mapping[str, str]) -> str:
    expression = {"key": HOSTNAME, "operator": "In", "values": list(hostnames.values())}
    required = {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}
    return orjson.dumps(
        {"nodeAffinity": {REQUIRED: required}}, option=orjson.OPT_SORT_KEYS
    ).decode()
