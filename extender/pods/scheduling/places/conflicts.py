"""Finds the nodes on which a pod would take a kept place."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from extender.engine.nodes import Mask
from extender.pods.cluster.assumed import NOMINEES, Basis
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.terms import Term
from extender.pods.framework.context import Context
from extender.pods.scheduling.places.place import Place

_IN_FLIGHT = (Basis.PASSED, Basis.BINDING, Basis.KEPT, *NOMINEES)


def short_of_resources(
    context: Context, pod: Pod, places: Sequence[Place], *, count_in_flight: bool = False
) -> Mask:
    kept: dict[str, Counter[str]] = defaultdict(Counter)
    for place in places:
        kept[place.node].update(place.requests)
    counted = {each.waiting.uid for each in places if each.waiting and each.can_start}
    bases = _IN_FLIGHT if count_in_flight else ()
    return context.model.short_beside(
        pod, kept, context.assumed.requests_on(kept, bases, pod, but=counted)
    )


def in_the_way(context: Context, pod: Pod, places: Sequence[Place], work: WorkLimit) -> Mask:
    """By host ports, and by required anti-affinity in either direction. Raises Blocked."""
    index, blocked = context.index, context.index.nowhere()
    own_terms = [each.term for each in pod.spec.affinity_terms if each.repels]
    nodes_by_key: dict[str, list[int]] = defaultdict(list)

    def selects(term: Term, other: Pod) -> bool:
        work.spend(1, "anti-affinity terms")
        covered = context.model.namespaces.covers(term, other.namespace)
        return bool(covered and term.selector and term.selector.matches(other.labels))

    for place in places:
        if other := place.occupant:
            at = index.find(place.node)
            ports = ((a, b) for a in other.spec.host_ports for b in pod.spec.host_ports)
            if any(theirs.clashes_with(ours) for theirs, ours in ports):
                blocked[at] = True
            terms = [e.term for e in other.spec.affinity_terms if e.repels and selects(e.term, pod)]
            for term in (*terms, *(each for each in own_terms if selects(each, other))):
                nodes_by_key[term.topology_key].append(at)
    for key, positions in nodes_by_key.items():
        domains = context.model.nodes.domains(key, work)
        for domain in set(domains[positions].tolist()) - {0}:
            blocked |= domains == domain
    return blocked
