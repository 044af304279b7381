"""A pod's volumes stay together: new ones join their group."""

from collections.abc import Iterator

from extender.engine.plugins import Condition
from extender.pods.claims import Claim
from extender.pods.drivers.hwameistor.case import HwameiStorCase
from extender.pods.drivers.hwameistor.rules.existing import check_not_migrating
from extender.pods.rules import Stage, rule
from extender.pods.volumes.reasons import blocked, refusal


def _groups(case: HwameiStorCase) -> Iterator[tuple[Claim, str, tuple[str, ...]]]:
    """Those that the pod's new volumes join: a claim in each, its name and its nodes."""
    state, lookup = case.state, case.lookup
    for each in case.lvm if case.new else ():
        volume = lookup.find(state.volumes, each.name)
        if volume and volume.dataset:
            continue
        # A group may list only its first claim, so its volumes are asked first.
        named = [volume.group] if volume and volume.group else []
        for name in named or sorted(lookup.all(state.groups_by_claim, each.claim.key)):
            check_not_migrating(case, each.claim, name)
            if found := lookup.find(state.groups, name):
                yield each.claim, name, found.nodes or (volume.nodes if volume else ())


@rule(
    "group",
    requires="The node is one of the LocalVolumeGroup that the pod's new claims join",
    waits_for="its volume group's nodes",
    remedy="let the pod run where the group is",
    stage=Stage.DATA,
)
def group(case: HwameiStorCase) -> Iterator[Condition]:
    for name, (claim, nodes) in {name: (c, nodes) for c, name, nodes in _groups(case)}.items():
        if not nodes:
            raise blocked(group, claim, f"its LocalVolumeGroup {name} has no nodes yet")
        inherited, earlier = case.index.only(nodes), case.common.replicas_within
        case.common.replicas_within = inherited if earlier is None else inherited & earlier
        why = f"the pod's LocalVolumeGroup {name} is on other nodes"
        yield Condition(inherited, refusal(group, [each.claim for each in case.new], why))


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
    homes = [(claim, nodes) for claim, _, nodes in _groups(case)]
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
