"""A pod's volumes stay together: new ones join their group."""

from collections.abc import Iterator

from extender.engine.ledger import less_in_doubt
from extender.engine.plugins import Condition
from extender.pods.drivers.hwameistor.case import HwameiStorCase
from extender.pods.drivers.hwameistor.rules.existing import check_not_migrating
from extender.pods.rules import Stage, rule
from extender.pods.volumes.reasons import blocked, refusal


@rule(
    "group",
    requires="The node is one of the LocalVolumeGroup that the pod's new claims join",
    waits_for="its volume group's nodes",
    remedy="let the pod run where the group is",
    stage=Stage.DATA,
)
def group(case: HwameiStorCase) -> Iterator[Condition]:
    for claim, name, nodes in case.groups:
        check_not_migrating(case.state, case.lookup, claim, name)
        if not nodes:
            raise blocked(group, claim, f"its LocalVolumeGroup {name} has no nodes yet")
        inherited, earlier = case.index.only(nodes), case.common.replicas_within
        case.common.replicas_within = inherited if earlier is None else inherited & earlier
        why = f"the pod's LocalVolumeGroup {name} is on other nodes"
        yield Condition(inherited, refusal(group, [each.claim for each in case.joining], why))
    for _, name, nodes in case.groups[:1]:
        fewest = min(case.joining, key=lambda each: each.replicas)
        why = f"it has fewer replicas than LocalVolumeGroup {name}, so it goes to the first nodes"
        yield Condition(
            case.index.only(nodes[: fewest.replicas]), refusal(group, fewest.claim, why)
        )


@group.checked_by(Stage.LAST)
def room_in_group(case: HwameiStorCase) -> Iterator[Condition]:
    storage = case.common.storage
    for _, name, nodes in case.groups[:1]:
        for volume in case.joining:
            if not all(storage.has_room_for(volume.name, volume, node) for node in nodes):
                case.common.wake_on(*map(less_in_doubt, volume.amounts))
                why = f"the driver wants room for it on every node of LocalVolumeGroup {name}"
                yield Condition(case.index.nowhere(), refusal(group, volume.claim, why))


@rule(
    "split",
    requires="Some one node has all of the pod's volumes and groups",
    waits_for="its volumes to share a node",
    remedy="migrate them onto one node",
    stage=Stage.DATA,
)
def split(case: HwameiStorCase) -> tuple[()]:
    if len(case.lvm) + len(case.existing_disks) == 1 and case.common.replicas_within is None:
        return ()
    homes = [(claim, nodes) for claim, _, nodes in case.groups]
    for each in (*case.lvm, *case.existing_disks):
        placed = case.common.storage.placed_volume(each.name, case.lookup)
        if placed and placed.pins_pod:
            homes.append((each.claim, placed.nodes))
    if len(homes) > 1 and not set.intersection(*(set(nodes) for _, nodes in homes)):
        involved = {claim.key for claim, _ in homes}
        claims = [each.claim for each in (*case.lvm, *case.raw) if each.claim.key in involved]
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
def neighbour(case: HwameiStorCase) -> tuple[()]:
    if not case.joining:
        return ()
    new, classes = [each.claim for each in case.joining], case.common.storage.classes
    if all(each.claim.declared_class is None for each in case.seen):
        why = "the driver overlooks a class in the beta annotation; set spec.storageClassName"
        raise blocked(neighbour, new, why)
    for use, claim in zip(case.common.pod.claims, case.common.demand.claims, strict=True):
        name = claim.declared_class
        if not use.ephemeral and name is not None and not case.lookup.find(classes, name):
            fault = f"StorageClass {name} does not exist" if name else 'storageClassName is ""'
            remedy = "create that class" if name else "give that claim a class"
            why = (
                f"the driver would fail on claim {claim.name}, whose {fault}; "
                f"{remedy}, or start a pod without that claim once"
            )
            raise blocked(neighbour, new, why)
    return ()
