"""Claims that the drivers get wrong when they are provisioned at the same moment.

kube-scheduler selects the node for all of a pod's claims at once. So we select it for those that
must go first, and hold the pod back until they are made.
"""

from collections.abc import Iterator

from extender.engine.ledger import fewer_holds
from extender.engine.plugins import Condition
from extender.pods.drivers.hwameistor.case import HwameiStorCase
from extender.pods.rules import rule
from extender.pods.volumes.leads import LEAD_ENDED
from extender.pods.volumes.reasons import not_yet
from extender.pods.volumes.volume import NewVolume


@rule(
    "order",
    requires="No other raw disk of the class is being taken on the node, and those of the pod's "
    "claims that must go first are made",
    waits_for="an earlier claim to be provisioned",
    remedy="nothing, unless it lasts: then run doctor",
)
def order(case: HwameiStorCase) -> Iterator[Condition]:
    if len(case.raw) < 2 and len(case.new) < 2:
        return
    common = case.common
    disks, awaits_disks = _first_disks(case)
    volumes = _fewest_replicas(case)
    leads = [each for each in (*disks, *volumes) if not each.claim.selected_node]
    if not (leads or volumes or awaits_disks):
        return
    preparation = common.prepare()
    preparation.leads = leads
    preparation.awaits_leads = awaits_disks or (bool(volumes) and not leads)
    claims = [each.claim for each in common.demand.new]
    if not any(claim.selected_node for claim in claims):
        common.wake_on(LEAD_ENDED)
        why = "they are provisioned in turn, and another such pod is ahead"
        open_nodes = common.traffic.leads.open_to(common.pod)
        yield Condition(open_nodes, not_yet(order, claims, why), provisional=True)
    why = "the extender is selecting the node for one after another"
    yield common.until_prepared(order, claims, why)


def _first_disks(case: HwameiStorCase) -> tuple[list[NewVolume], bool]:
    """The next of each class, unless it is the last; and whether an earlier one is unlisted.

    The driver takes a disk that node status calls Available, and reserves nothing.
    """
    storage = case.common.storage
    leads: list[NewVolume] = []
    awaited = False
    for pool in dict.fromkeys(each.pool for each in case.new_disks):
        unstarted, started = [], []
        for each in case.raw:
            placed = storage.placed_volume(each.name, case.lookup)
            if placed and placed.pool == pool:
                started.append(each)
            elif isinstance(each, NewVolume) and each.pool == pool:
                if each.claim.selected_node:
                    started.append(each)
                else:
                    unstarted.append(each)
        unlisted = any(not storage.ledger.listed_on(pool.resource, each.name) for each in started)
        if unstarted and unlisted:
            case.common.wake_on(fewer_holds(pool.resource))
            awaited = True
        elif len(unstarted) > 1:
            leads.append(unstarted[0])
    return leads, awaited


def _fewest_replicas(case: HwameiStorCase) -> list[NewVolume]:
    """They would be made on the first nodes of a larger group, whichever node is the pod's."""
    if not case.joining:
        return []
    fewest = min(each.replicas for each in case.joining)
    size = max(fewest, len(case.groups[0].nodes) if case.groups else 0)
    if any(each.replicas > size and not each.claim.selected_node for each in case.joining):
        return [each for each in case.joining if each.replicas == fewest]
    return []
