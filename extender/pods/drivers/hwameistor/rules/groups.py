"""A pod's volumes stay together: new ones join their group."""

from collections.abc import Iterator

from extender.engine.ledger import less_in_doubt
from extender.engine.plugins import NodeFilter
from extender.engine.rules import Stage, rule
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.rules.existing import check_not_migrating
from extender.pods.volumes.reasons import blocked, refusal


@rule(
    "group",
    requires="The node is one of the LocalVolumeGroup that the pod's new claims join",
    waits_for="its volume group's nodes",
    remedy="let the pod run where the group is",
    stage=Stage.DATA,
)
def group(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for claim, name, nodes in cycle.groups:
        check_not_migrating(cycle.state, cycle.lookup, claim, name)
        if not nodes:
            raise blocked(group, claim, f"its LocalVolumeGroup {name} has no nodes yet")
        inherited, earlier = cycle.index.only(nodes), cycle.common.replicas_within
        cycle.common.replicas_within = inherited if earlier is None else inherited & earlier
        why = f"the pod's LocalVolumeGroup {name} is on other nodes"
        yield NodeFilter(inherited, refusal(group, [each.claim for each in cycle.joining], why))
    for _, name, nodes in cycle.groups[:1]:
        fewest = min(cycle.joining, key=lambda each: each.replicas)
        why = f"it has fewer replicas than LocalVolumeGroup {name}, so it goes to the first nodes"
        yield NodeFilter(
            cycle.index.only(nodes[: fewest.replicas]), refusal(group, fewest.claim, why)
        )


@group.checked_by(Stage.LAST)
def room_in_group(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    storage = cycle.common.storage
    for _, name, nodes in cycle.groups[:1]:
        for volume in cycle.joining:
            if not all(storage.has_room_for(volume.name, volume, node) for node in nodes):
                cycle.common.wake_on(*map(less_in_doubt, volume.amounts))
                why = f"the driver wants room for it on every node of LocalVolumeGroup {name}"
                yield NodeFilter(cycle.index.nowhere(), refusal(group, volume.claim, why))


@rule(
    "split",
    requires="Some one node has all of the pod's volumes and groups",
    waits_for="its volumes to share a node",
    remedy="migrate them onto one node",
    stage=Stage.DATA,
)
def split(cycle: HwameiStorCycle) -> tuple[()]:
    if len(cycle.lvm) + len(cycle.existing_disks) == 1 and cycle.common.replicas_within is None:
        return ()
    homes = [(claim, nodes) for claim, _, nodes in cycle.groups]
    for each in (*cycle.lvm, *cycle.existing_disks):
        placed = cycle.common.storage.placed_volume(each.name, cycle.lookup)
        if placed and placed.pins_pod:
            homes.append((each.claim, placed.nodes))
    if len(homes) > 1 and not set.intersection(*(set(nodes) for _, nodes in homes)):
        involved = {claim.key for claim, _ in homes}
        claims = [each.claim for each in (*cycle.lvm, *cycle.raw) if each.claim.key in involved]
        why = "the volumes are already split over different nodes; migrate them onto one"
        raise blocked(split, claims, why)
    return ()


@rule(
    "neighbour",
    requires="The driver can look up the StorageClass of every claim of the pod",
    waits_for="a class for each of its claims",
    remedy="create the class, or have the new claim provisioned by a pod without the other",
    stage=Stage.NODE,
)
def neighbour(cycle: HwameiStorCycle) -> tuple[()]:
    if not cycle.joining:
        return ()
    new, classes = [each.claim for each in cycle.joining], cycle.common.storage.classes
    if all(each.claim.declared_class is None for each in cycle.seen):
        why = "the driver overlooks a class in the beta annotation; set spec.storageClassName"
        raise blocked(neighbour, new, why)
    for use, claim in zip(cycle.common.pod.claims, cycle.common.demand.claims, strict=True):
        name = claim.declared_class
        if not use.ephemeral and name is not None and not cycle.lookup.find(classes, name):
            fault = f"StorageClass {name} does not exist" if name else 'storageClassName is ""'
            remedy = "create that class" if name else "give that claim a class"
            why = (
                f"the driver would fail on claim {claim.name}, whose {fault}; "
                f"{remedy}, or start a pod without that claim once"
            )
            raise blocked(neighbour, new, why)
    return ()
