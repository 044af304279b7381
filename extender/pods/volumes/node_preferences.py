"""What the cluster model says of a pod's nodes, for when we choose in kube-scheduler's place."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from extender.engine.nodes import Mask, Values
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.node_infos import ZONE
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_counts import per_domain
from extender.pods.volumes.storage import Storage


@dataclass(slots=True)
class NodePreferences:
    """Each array has a value for every node."""

    own_domains: list[Values]
    """For each rule by which the members of its workload divide the nodes, each node's domain.

    A member can always return to its own domain. Any other may be taken by a member to come.
    """
    admitted: Mask
    """The node would take the pod if it were empty."""
    feasible: Mask
    """It would take the pod now."""
    preferred: Values
    """kube-scheduler's points for affinity, spreading and PreferNoSchedule taints."""
    load: Values
    """Its points for free CPU and memory."""
    zones: Values
    rival_replicas: Values
    """Pods that its required anti-affinity avoids, and that would fail over to here."""
    arriving_siblings: Values
    """Pods that it would rather avoid, and whose nodes kube-scheduler has yet to choose."""


def node_preferences(pod: Pod, storage: Storage, result: PluginResult) -> NodePreferences:
    """Raises Blocked while the model is working. What it can never judge is left neutral."""
    index, reads = storage.index, PluginResult()
    zeros = np.zeros((5, len(index)), np.int64)
    found = NodePreferences([], index.known(), index.known(), *zeros)
    try:
        _fill(found, pod, storage, storage.context.work_for(pod, reads))
    except Blocked as blocked:
        if blocked.provisional:
            result.depends_on |= reads.depends_on
            result.retry_on_timer = True
            raise
    return found


def _fill(found: NodePreferences, pod: Pod, storage: Storage, work: WorkLimit) -> None:
    model, spec = storage.context.in_flight, pod.spec
    found.zones = model.nodes.domains(ZONE, work)
    found.admitted = model.admitting(pod, work)
    found.feasible = model.feasible(pod, work)
    if len(at := np.flatnonzero(found.admitted)):
        found.preferred[at], found.load[at] = model.score_parts(pod, at, work)

    required = [each.term for each in spec.affinity_terms if each.required]
    required += (each.term for each in spec.spread if each.required)
    own = (term for term in required if term.selects(pod.labels))
    found.own_domains = [model.nodes.domains(term.topology_key, work) for term in own]
    arriving = list(_arriving(pod, storage, work))
    for other, nodes in arriving:
        if pod.owner and other.owner == pod.owner:
            found.arriving_siblings += nodes
    repelling = [each.term for each in spec.affinity_terms if each.repels]
    avoiding = [each.term for each in spec.affinity_terms if each.weight < 0]
    for term in (*avoiding, *(each.term for each in spec.spread)):
        work.spend(len(arriving) * term.size, "pods on their way")
        rivals = [nodes for other, nodes in arriving if term.selects(other.labels)]
        if term in repelling:
            for other in model.pods_matching(pod, term, work):
                rivals.append(storage.index.only(storage.replica_nodes(other)))
        counts = np.zeros(len(storage.index), np.int64)
        for nodes in rivals:
            counts += nodes
        total = found.rival_replicas if term in repelling else found.arriving_siblings
        total += per_domain(counts, model.nodes.domains(term.topology_key, work))


def _arriving(pod: Pod, storage: Storage, work: WorkLimit) -> Iterator[tuple[Pod, Mask]]:
    """The other pods of its namespace whose replicas have nodes, each with those nodes."""
    index, spec = storage.index, pod.spec
    if not (pod.owner or spec.affinity_terms or spec.spread):
        return
    for entry in storage.context.assumed.by_namespace[pod.namespace].values():
        work.spend(1, "pods on their way")
        if entry.pod.uid != pod.uid and (nodes := entry.replica_nodes or entry.pinned_to):
            yield entry.pod, index.only(nodes)
