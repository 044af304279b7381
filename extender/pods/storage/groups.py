"""A pod's volumes stay together: new ones join their group, and a group migrates as a whole."""

from collections.abc import Iterable, Iterator

from extender.engine.nodes import Mask
from extender.engine.plugins import Condition
from extender.pods.claims import Claim
from extender.pods.plugin import Blocked, Lookup
from extender.pods.storage.demand import Demand
from extender.pods.storage.reasons import blocked, refusal
from extender.pods.storage.state import StorageState


def check_not_migrating(claim: Claim, group: str, state: StorageState, lookup: Lookup) -> None:
    if group and (migrating := lookup.all(state.migrating_by_group, group)):
        why = f"volume {min(migrating)} of its LocalVolumeGroup {group} is migrating"
        raise blocked("migration", claim, why)


class Grouping:
    """Where a pod's volumes already are. Raises Blocked if no one node has them all."""

    def __init__(self, demand: Demand, state: StorageState, lookup: Lookup) -> None:
        self._state = state
        self._new = [volume.claim for volume in demand.new]
        self._groups: dict[str, tuple[str, ...]] = {}
        homes: list[tuple[Claim, Iterable[str]]] = []
        for each in demand.lvm:
            volume = lookup.find(state.volumes, each.name)
            if volume and volume.nodes and not volume.dataset:
                homes.append((each.claim, volume.nodes))
            if not demand.new or (volume and volume.dataset):
                continue
            # A group may list only its first claim, so its volumes are asked first.
            named = [volume.group] if volume and volume.group else []
            for name in named or sorted(lookup.all(state.groups_by_claim, each.claim.key)):
                check_not_migrating(each.claim, name, state, lookup)
                if group := lookup.find(state.groups, name):
                    nodes = self._groups[name] = group.nodes or (volume.nodes if volume else ())
                    if not nodes:
                        why = f"its LocalVolumeGroup {name} has no nodes yet"
                        raise blocked("group", each.claim, why)
                    homes.append((each.claim, nodes))
        for disk in demand.existing_disks:
            if raw := lookup.find(state.disk_volumes, disk.name):
                homes.append((disk.claim, raw.nodes))
        if len(homes) > 1 and not set.intersection(*(set(nodes) for _, nodes in homes)):
            claims = {claim.key: claim for claim, _ in homes}.values()
            why = "the volumes are already split over different nodes; migrate them onto one"
            raise Blocked(refusal("split", claims, why))

    @property
    def nodes(self) -> Mask | None:
        """The nodes that new volumes inherit, if they join a group."""
        if not self._groups:
            return None
        return self._state.index.only(set.intersection(*map(set, self._groups.values())))

    def conditions(self) -> Iterator[Condition]:
        for name, nodes in self._groups.items():
            why = f"the pod's LocalVolumeGroup {name} is on other nodes"
            yield Condition(self._state.index.only(nodes), refusal("group", self._new, why))
