"""This driver's own rules. The first repeats kube-scheduler's, so that explain agrees."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from extender.engine.ledger import less_in_doubt, more_room
from extender.engine.nodes import Mask, Values
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Rule, Stage
from extender.kube.quantity import format_bytes
from extender.pods.drivers.csi_capacity import volume_groups
from extender.pods.drivers.csi_capacity.pools import ClassPools, limits_changed
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.drivers.csi_capacity.volume_groups import Request
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.rules import room
from extender.pods.volumes.volume import LARGEST_FIGURE


class CsiCapacityCycle(NamedTuple):
    common: CycleState
    state: CsiCapacityState


@room.size.checked_by(Stage.LAST)
def largest_volume(cycle: CsiCapacityCycle) -> Iterator[NodeFilter]:
    for each in cycle.common.demand.new:
        claim, name = each.claim, each.claim.storage_class
        # Once it has a node, the figure may have fallen by the claim itself.
        if (pools := cycle.state.pools.get(name)) and not claim.selected_node:
            cycle.common.wake_on(limits_changed(name))
            limits = pools.largest_volume[name].values
            size = min(pools.quirks[name].size_for(claim), LARGEST_FIGURE + 1)
            why = f"larger than the largest volume that StorageClass {name} can have there"
            reason = refusal(room.size, claim, why)
            yield NodeFilter(limits >= size, reason, figures=partial(_figures, size, limits))


def _figures(size: int, limits: Values, at: int) -> str:
    largest = int(limits[at])
    return f"needs {format_bytes(size)}, at most {format_bytes(largest)}" if largest < size else ""


@room.late_capacity.checked_by(Stage.LAST)
def thin_or_thick(cycle: CsiCapacityCycle) -> Iterator[NodeFilter]:
    """A pool that may be thin is filled only up to its figure, until a volume shows which it is."""
    common, state = cycle
    if not common.capacity or not common.context.acting:  # A command sees no volume being made.
        return
    for kind, claims in common.capacity.claims_by_pool.items():
        pools = state.pools.get(claims[0].storage_class)
        if not pools or not pools.on_trial or all(claim.selected_node for claim in claims):
            continue
        common.wake_on(less_in_doubt(kind.resource))
        space, left = common.capacity.rooms[kind.resource], pools.trial_room.values
        # Claims above the figure are tried at once: there may be no other volume to learn from.
        needs_thin = space.wanted > pools.trial_figure.values
        why = f"the {kind.label} pool's published capacity has yet to show whether it is thin"
        reason = not_yet(room.late_capacity, claims, why)
        yield NodeFilter(needs_thin | space.fits(left), reason, FilterKind.PROVISIONAL)
        reserved = space.reported - space.after_tentative
        why = f"unless the {kind.label} pool proves thin, its room is held for other claims"
        reason = not_yet(room.held, claims, why)
        yield NodeFilter(needs_thin | space.fits(left - reserved), reason, FilterKind.PROVISIONAL)


@room.capacity.checked_by(Stage.LAST)
def one_volume_group(cycle: CsiCapacityCycle) -> Iterator[NodeFilter]:
    """The ledger adds up an OpenEBS LVM class's volume groups, but no volume spans two."""
    common, state = cycle
    lvm = {each.kind.resource: each for each in state.pools.values() if each.group_pattern}
    if all(volume_groups.names_one_group(each.group_pattern) for each in lvm.values()):
        return
    new = [v for v in common.demand.new if v.pool.resource in lvm and not v.claim.selected_node]
    if not new:
        return
    requests = [(lvm[each.pool.resource].group_pattern, each.size) for each in new]
    settled, possible = _reserved_in_groups(common, lvm)
    may_fit, fits = common.everywhere(True), common.everywhere(True)
    for at in np.flatnonzero(common.offered).tolist():
        name = common.index.names[at]
        node = state.lvm_node(name)
        if not node or not all(volume_groups.matching(each, node.groups) for each, _ in requests):
            continue
        made = [(each.group_pattern, n) for each in lvm.values() for n in each.unshown_on(name)]
        known = made + settled[at]
        held = [request for request, nodes in possible if nodes[at]]
        fits[at] = volume_groups.fit_after(node.groups, known + held, requests)
        if not fits[at]:
            doubts = filter(None, map(common.storage.in_doubt.get, lvm))
            certain = [] if any(each.values[at] for each in doubts) else known
            may_fit[at] = volume_groups.fit_after(node.groups, certain, requests)
    if not fits.all():
        common.wake_on(*map(more_room, lvm), *map(less_in_doubt, lvm))
    claims = [each.claim for each in new]
    why = "not enough free space in any one of the volume groups that match"
    yield NodeFilter(may_fit, refusal(room.capacity, claims, why))
    why = "other claims that are being placed may need the same volume group"
    yield NodeFilter(fits, not_yet(room.held, claims, why), FilterKind.PROVISIONAL)


def _reserved_in_groups(
    cycle: CycleState, lvm: Mapping[str, ClassPools]
) -> tuple[dict[int, list[Request]], list[tuple[Request, Mask]]]:
    """Other pods' volumes: by position those whose node is settled, and the rest with theirs."""
    ledger, own = cycle.storage.ledger, cycle.demand.needs
    settled, possible = defaultdict(list), []
    for resource, pools in lvm.items():
        for (key, at), size in ledger.unreported(resource).items():
            if key not in own:
                settled[at].append((pools.group_pattern, size))
        for key, each in (ledger.tentative | ledger.with_priority).items():
            if key not in own and (amount := each.amounts.get(resource)):
                outranks = each.priority is not None and each.priority >= cycle.pod.priority
                nodes = ledger.candidates_of(each) | cycle.index.only(
                    each.nodes if outranks else ()
                )
                possible.append(((pools.group_pattern, amount), nodes))
    return settled, possible


RULES: Sequence[Rule[CsiCapacityCycle]] = [
    largest_volume,
    one_volume_group,
    thin_or_thick,
]
