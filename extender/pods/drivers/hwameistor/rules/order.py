"""Claims that the drivers get wrong when they are provisioned at the same moment.

kube-scheduler selects the node for all of a pod's claims at once. So we select it for those that
must go first, and hold the pod back until they are made.
"""

from collections.abc import Iterator

from extender.engine.ledger import less_in_doubt
from extender.engine.nodes import Mask
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import rule
from extender.pods.cluster.assumed import KEPT_NODE_RELEASED, Basis
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import not_yet
from extender.pods.volumes.volume import NewVolume


@rule(
    "order",
    requires="No other raw disk of the class is being taken on the node, and those of the pod's "
    "claims that must go first are made",
    waits_for="an earlier claim to be provisioned",
    remedy="nothing, unless it lasts: then run doctor",
)
def order(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    if len(cycle.raw) < 2 and len(cycle.new) < 2:
        return
    common = cycle.common
    disks, awaits_disks = _first_disks(cycle)
    volumes = _fewest_replicas(cycle)
    provision_first = [each for each in (*disks, *volumes) if not each.claim.selected_node]
    if not (provision_first or volumes or awaits_disks):
        return
    patches = common.prepare()
    patches.provision_first = provision_first
    patches.awaits_first = awaits_disks or (bool(volumes) and not provision_first)
    claims = [each.claim for each in common.demand.new]
    if not any(claim.selected_node for claim in claims):
        common.wake_on(KEPT_NODE_RELEASED)
        why = "they are provisioned in turn, and another such pod is ahead"
        yield NodeFilter(_open_nodes(common), not_yet(order, claims, why), FilterKind.PROVISIONAL)
    why = "the extender is selecting the node for one after another"
    yield common.until_prepared(order, claims, why)


def _open_nodes(cycle: CycleState) -> Mask:
    """A volume cannot move once it is made, so pods whose node we select go one at a time."""
    pod, context = cycle.pod, cycle.context
    stuck_before = context.clock() - context.options.hold_timeout
    kept = context.assumed.by_basis[Basis.KEPT].values()
    ahead = [each for each in kept if each.pod.uid != pod.uid and each.since > stuck_before]
    cycle.result.retry_on_timer |= bool(ahead)  # No signal tells of one that has got stuck.
    rivals = (each.pod for each in ahead if each.pod.namespace == pod.namespace)
    if pod.keeps_apart and any(each.keeps_apart for each in rivals):
        return cycle.index.nowhere()
    return ~cycle.index.only(each.node for each in ahead)


def _first_disks(cycle: HwameiStorCycle) -> tuple[list[NewVolume], bool]:
    """The next of each class, unless it is the last; and whether an earlier one is unlisted.

    The driver takes a disk that node status calls Available, and reserves nothing.
    """
    storage = cycle.common.storage
    provision_first: list[NewVolume] = []
    awaited = False
    for pool in dict.fromkeys(each.pool for each in cycle.new_disks):
        unstarted, started = [], []
        for each in cycle.raw:
            placed = storage.placed_volume(each.name, cycle.lookup)
            if placed and placed.pool == pool:
                started.append(each)
            elif isinstance(each, NewVolume) and each.pool == pool:
                if each.claim.selected_node:
                    started.append(each)
                else:
                    unstarted.append(each)
        unlisted = any(not storage.ledger.listed_on(pool.resource, each.name) for each in started)
        if unstarted and unlisted:
            cycle.common.wake_on(less_in_doubt(pool.resource))
            awaited = True
        elif len(unstarted) > 1:
            provision_first.append(unstarted[0])
    return provision_first, awaited


def _fewest_replicas(cycle: HwameiStorCycle) -> list[NewVolume]:
    """They would be made on the first nodes of a larger group, whichever node is the pod's."""
    if not cycle.joining:
        return []
    fewest = min(each.replicas for each in cycle.joining)
    size = max(fewest, len(cycle.groups[0].nodes) if cycle.groups else 0)
    if any(each.replicas > size and not each.claim.selected_node for each in cycle.joining):
        return [each for each in cycle.joining if each.replicas == fewest]
    return []
