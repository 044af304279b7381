"""Keeps other pods out of the room of a pod that kube-scheduler does not count on its node."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult, Refusal
from extender.engine.rules import Blocked
from extender.pods.cluster.assumed import NOMINEES, Basis
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.model import POD_JOINED, POD_LEFT
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.resources import Amounts
from extender.pods.cluster.terms import Term
from extender.pods.framework.context import Context

_MAY_BIND = [basis for basis in Basis if basis is not Basis.CHOSEN]
"""A pod whose replicas' nodes we are choosing has to pass filter first."""


class KeptRoom(NamedTuple):
    node: str
    requests: Amounts
    occupant: Pod | None = None
    """The pod whose host ports and anti-affinity count as if it ran there."""
    is_a_guess: bool = False
    """It may prove not to be needed, so it refuses no pod for good."""


def leave_room(
    context: Context,
    pod: Pod,
    among: Mask,
    kept: Sequence[KeptRoom],
    refusal: Refusal,
    not_yet: Refusal,
) -> PluginResult | None:
    """Refuses those of these nodes on which the pod would take kept room, if there are any.

    `not_yet` is for the nodes where that rests on a guess, or on where other pods end up.
    """
    if not kept:
        return None
    result = PluginResult()
    work = context.work_for(pod, result)

    def taken(rooms: Sequence[KeptRoom], *, after_others: bool) -> Mask:
        offered = [each for each in rooms if among[context.index.find(each.node)]]
        nodes = _short_of_resources(context, pod, offered, after_others=after_others)
        with suppress(Blocked):  # A tenant's many terms must not get other pods refused.
            nodes |= _in_the_way(context, pod, rooms, work)
        return nodes & among

    if not some(contested := taken(kept, after_others=True)):
        return None
    certain = taken([each for each in kept if not each.is_a_guess], after_others=False)
    result.filters.append(NodeFilter(~certain, refusal))
    result.depends_on.add(POD_LEFT)
    if some(contested & ~certain):
        result.filters.append(NodeFilter(~contested, not_yet, FilterKind.PROVISIONAL))
        result.depends_on.add(POD_JOINED)
        result.retry_on_timer = True  # The pods on their way can go elsewhere.
    return result


def _short_of_resources(
    context: Context, pod: Pod, kept: Sequence[KeptRoom], *, after_others: bool
) -> Mask:
    """With `after_others`, each pod on its way takes its share first, on every node it may get."""
    index, short = context.index, context.index.nowhere()
    if not kept:
        return short

    def as_row(requests: Amounts) -> NDArray[np.float64]:
        return np.array([requests.get(name, 0) for name in pod.spec.requests], np.float64)

    # A row for each node, and a column for each resource that the pod requests.
    rows = {node: row for row, node in enumerate({each.node for each in kept})}
    positions = index.positions(list(rows))
    needed = np.zeros((len(rows), len(pod.spec.requests)))
    for each in kept:
        needed[rows[each.node]] += as_row(each.requests)
    left = np.stack([context.model.free(name)[positions] for name in pod.spec.requests], 1) - needed

    counted = {pod.uid, *(each.occupant.uid for each in kept if each.occupant)}
    groups = (context.assumed.by_basis[each].values() for each in _MAY_BIND if after_others)
    for other in itertools.chain(*groups):
        yields = other.basis in NOMINEES and other.pod.priority < pod.priority
        if yields or other.pod.uid in counted:
            continue
        if other.node in rows:
            left[rows[other.node]] -= as_row(other.pod.spec.requests)
        elif not other.node and other.nodes is not None:
            left[index.resized(other.nodes)[positions]] -= as_row(other.pod.spec.requests)
    short[positions] = ((needed > 0) & (left < as_row(pod.spec.requests))).any(axis=1)
    return short


def _in_the_way(context: Context, pod: Pod, kept: Sequence[KeptRoom], work: WorkLimit) -> Mask:
    """By host ports, and by required anti-affinity in either direction. Raises Blocked."""
    index, blocked = context.index, context.index.nowhere()
    own_terms = [each.term for each in pod.spec.affinity_terms if each.repels]
    nodes_by_key: dict[str, list[int]] = defaultdict(list)

    def selects(term: Term, other: Pod) -> bool:
        work.spend(1, "anti-affinity terms")
        return term.selects(other.labels) and context.model.namespaces.covers(term, other.namespace)

    for node, _, other, _ in kept:
        if other:
            at = index.find(node)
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
