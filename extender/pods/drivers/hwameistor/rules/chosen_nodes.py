"""New volumes with several replicas, all of whose nodes we choose.

The storage controller picks only among the nodes that the claim's affinity annotation admits.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from extender.engine.ledger import settled
from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Stage
from extender.pods.cluster.affinity import AffinityAndTolerations
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations
from extender.pods.drivers.hwameistor.controller import ControllerView
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.rules.replicas import (
    annotate,
    annotations,
    controller,
    controller_refusals,
    malformed,
    wanted_on,
)
from extender.pods.volumes.claim_patches import ReplicaPlacement
from extender.pods.volumes.claim_writer import Edit
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.rules.room import held


@annotations.checked_by(Stage.LAST)
def chosen_nodes(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    common, capacity = cycle.common, cycle.common.capacity
    if not cycle.placed_by_us or not capacity:
        return
    claims = [each.claim for each in cycle.placed_by_us]
    real = {claim.key: wanted_on(claim, cycle) for claim in claims}
    count = max(each.replicas for each in cycle.placed_by_us)
    fixed, origin = _fixed(cycle, count)
    count, is_fixed = max(count, len(fixed)), cycle.index.only(fixed)
    try:
        tolerated, eligible = _eligible(cycle, set(real.values()))
    except ValueError as error:
        raise malformed(claims, error) from error

    if some(is_fixed & ~tolerated):
        why = f"a node of {origin} has a taint that the storage controller finds untolerated"
        yield NodeFilter(cycle.index.nowhere(), refusal(controller, claims, why))
    elif np.count_nonzero(is_fixed & capacity.after_assumed) < len(fixed):
        why = f"a node of {origin} has no room for a replica"
        yield NodeFilter(cycle.index.nowhere(), refusal(controller, claims, why))
    eligible |= is_fixed
    yield from controller_refusals(claims, count, eligible, capacity.after_assumed)

    free = eligible & capacity.after_tentative
    enough = np.count_nonzero(free) >= count and not some(is_fixed & ~free)
    why = "the room for its other replicas is held for other claims that are being placed"
    yield NodeFilter(common.everywhere(enough), not_yet(held, claims, why), FilterKind.PROVISIONAL)

    patches, chosen = common.prepare(), cycle.placed_by_us[0].targets
    is_chosen = cycle.index.only(chosen)
    if _another_pod_is_ahead(cycle):
        patches.gives_way = True
        real = {claim.key: claim_annotations.read(claim) for claim in claims}
        free = capacity.after_tentative
    hostnames = cycle.controller.hostnames(chosen)
    written = not any(claim_annotations.changes(c, real[c.key], hostnames) for c in claims)
    if not written or np.count_nonzero(is_chosen & free) != count or some(is_fixed & ~is_chosen):
        chosen = ()
    edits = partial(_edits, cycle.controller, claims, real)
    patches.replicas = ReplicaPlacement(cycle.placed_by_us, count, fixed, free, chosen, edits)
    why = "the extender is choosing its replicas' nodes, and writing them to the claim"
    yield common.until_prepared(annotations, claims, why, ready=chosen)


def _fixed(cycle: HwameiStorCycle, count: int) -> tuple[Sequence[str], str]:
    """The nodes that the pod's other volumes have settled, and in words which those are."""
    if cycle.groups and any(each in cycle.joining for each in cycle.placed_by_us):
        return cycle.groups[0].nodes[:count], f"LocalVolumeGroup {cycle.groups[0].name}"
    for each in cycle.joining:
        if each.claim.selected_node and each.targets:
            return each.targets, f"claim {each.claim.name}"
    return (), ""


def _eligible(cycle: HwameiStorCycle, all_texts: set[AffinityAndTolerations]) -> tuple[Mask, Mask]:
    """The nodes whose taints the controller allows, and those of them that suit the pod too."""
    common, view = cycle.common, cycle.controller
    # Once a claim has its node no other is offered, which must not undo the choice.
    vouched_for = common.offered | cycle.index.only(cycle.placed_by_us[0].targets)
    tolerated = cycle.index.known()
    suitable = view.nameable.values & (common.offered | ~view.cordoned.values)
    for texts in all_texts:
        tolerated &= view.tolerates(texts, common.work)
        suitable &= common.context.model.nodes.affinity_allows(texts.affinity, common.work)
        suitable &= vouched_for | view.by_pods(texts, common.pod.namespace, common.work)
    return tolerated, tolerated & suitable


def _another_pod_is_ahead(cycle: HwameiStorCycle) -> bool:
    """Pods that share a claim must not overwrite each other's choice for ever."""
    reservations, pod = cycle.common.reservations, cycle.common.pod
    shared = [
        v.name for v in cycle.placed_by_us if reservations.is_answered_for_others(v.name, pod)
    ]
    cycle.common.wake_on(*map(settled, shared))
    return bool(shared)


def _edits(
    view: ControllerView,
    claims: Sequence[Claim],
    real: Mapping[str, AffinityAndTolerations],
    nodes: Sequence[str],
) -> list[Edit]:
    return [annotate(claim, real[claim.key], view.hostnames(nodes)) for claim in claims]
