"""Finds the pods whose unknown nodes could spoil a sample for one of their siblings.

kube-scheduler knows where the pod before this one went, and we do not until its claim or its
binding says so. If it took the sample's only good zone, a node outside the sample is now better.
"""

from collections.abc import Iterator

import numpy as np

from extender.engine.nodes import Mask
from extender.pods.cluster.assumed import AssumedPod, Basis
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.node_infos import HOSTNAME, ZONE
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_table import SPREAD_BY_DEFAULT
from extender.pods.framework.context import Context

SIBLING_LIMIT = 5.0
"""Seconds for a sibling's node to show. After that the pod takes what the sample has."""


def unsettled_siblings(
    context: Context, pod: Pod, good: Mask, passed: Mask, offered: Mask
) -> list[AssumedPod]:
    """Those that may have taken all the good domains of the offer. Raises Blocked."""
    work = context.work_for(pod)
    for key, siblings in _by_topology_key(context, pod, work):
        domains = context.model.nodes.domains(key, work)
        hidden = np.setdiff1d(domains[passed], domains[passed & offered])
        if len(hidden) and len(np.unique(domains[good & offered])) <= len(siblings):
            return siblings
    return []


def _by_topology_key(
    context: Context, pod: Pod, work: WorkLimit
) -> Iterator[tuple[str, list[AssumedPod]]]:
    spec = pod.spec
    terms = [each.term for each in spec.affinity_terms if each.weight < 0 and not each.required]
    terms += (each.term for each in spec.spread if not each.required)
    by_default = not spec.spread and pod.owner_kind in SPREAD_BY_DEFAULT
    if not (terms or by_default):
        return
    recently = context.clock() - SIBLING_LIMIT
    unsettled = [
        each
        for each in context.assumed.by_basis[Basis.PASSED].values()
        if not each.node and each.since > recently
        if each.pod.namespace == pod.namespace and each.pod.uid != pod.uid
    ]
    for term in terms if unsettled else ():
        work.spend(len(unsettled) * term.size, "pods on their way")
        if matching := [each for each in unsettled if term.selects(each.pod.labels)]:
            yield term.topology_key, matching
    if by_default and (same_owner := [each for each in unsettled if each.pod.owner == pod.owner]):
        yield from ((HOSTNAME, same_owner), (ZONE, same_owner))
