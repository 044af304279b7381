"""One pod's HwameiStor volumes, as this driver's rules see them."""

from functools import cached_property
from typing import NamedTuple

from extender.engine.nodes import Mask, some
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations
from extender.pods.drivers.hwameistor.controller import ControllerView
from extender.pods.drivers.hwameistor.planning import NewDisk, NewLvmVolume
from extender.pods.drivers.hwameistor.records import DISK_DRIVER, LVM_DRIVER
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.volume import ExistingVolume, NewVolume


class JoinedGroup(NamedTuple):
    claim: Claim
    """The one through which it was found."""
    name: str
    nodes: tuple[str, ...]


class HwameiStorCycle:
    def __init__(
        self, common: CycleState, state: HwameiStorState, controller: ControllerView
    ) -> None:
        self.common = common
        self.lookup = common.lookup
        self.index = common.index
        self.state = state
        self.controller = controller
        demand = common.demand
        self.existing = [each for each in demand.existing if each.provisioner == LVM_DRIVER]
        self.existing_disks = [each for each in demand.existing if each.provisioner == DISK_DRIVER]
        self.new = [each for each in demand.new if isinstance(each, NewLvmVolume)]
        self.new_disks = [each for each in demand.new if isinstance(each, NewDisk)]
        self.lvm: list[ExistingVolume | NewVolume] = [*self.existing, *self.new]
        self.raw: list[ExistingVolume | NewVolume] = [*self.existing_disks, *self.new_disks]
        self.needing_peers = list(filter(common.storage.needs_peers, self.new))
        self.accepted: dict[str, Mask] = {}
        """By new volume: where the storage controller would put a replica, if not anywhere."""

    @cached_property
    def seen(self) -> list[ExistingVolume | NewVolume]:
        """The LVM volumes that the driver takes for the pod's, in order: no ephemeral ones."""
        by_key = {each.claim.key: each for each in self.lvm}
        uses = (use for use in self.common.pod.claims if not use.ephemeral)
        return [by_key[use.key] for use in uses if use.key in by_key]

    @cached_property
    def joining(self) -> list[NewVolume]:
        """Those that are yet to be put in the pod's group, or to found it."""
        placed = self.common.storage.placed_volume
        new = (each for each in self.seen if isinstance(each, NewVolume))
        return [v for v in new if not v.claim.populated and not placed(v.name, self.lookup)]

    @cached_property
    def groups(self) -> list[JoinedGroup]:
        """The driver finds a group only by the claims that it lists, and takes the first."""
        found: dict[str, JoinedGroup] = {}
        for each in self.seen if self.joining else ():
            volume = self.lookup.find(self.state.volumes, each.name)
            if volume and volume.dataset:
                continue
            if volume and volume.group:  # It is made before its volume.
                self.lookup.expect(self.state.groups, volume.group)
            listing = self.lookup.all(self.state.groups_by_claim, each.claim.key)
            for name, group in sorted(listing.items()):
                nodes = group.nodes or (volume.nodes if volume else ())
                found.setdefault(name, JoinedGroup(each.claim, name, nodes))
        return list(found.values())

    @cached_property
    def placed_by_us(self) -> list[NewLvmVolume]:
        """Those whose replicas' nodes we are to choose."""
        if not self.needing_peers or not (capacity := self.common.capacity):
            return []
        unchosen = [
            v for v in self.needing_peers if not v.claim.selected_node and _annotations_count(v)
        ]
        if not unchosen:
            return []
        if some(self.common.offered & capacity.after_assumed & ~self.controller.nameable.values):
            return []
        if self.groups or any(each.replicas == 1 for each in self.joining):
            return unchosen
        # A new group's nodes follow the annotations of the pod's first claim alone.
        first = next((v for v in self.seen if v.claim.declared_class is not None), None)
        if isinstance(first, NewVolume) and (first.targets or first in unchosen):
            return unchosen
        return [each for each in unchosen if each not in self.joining]

    @cached_property
    def placed_by_controller(self) -> list[NewLvmVolume]:
        """Those whose peers the storage controller picks."""
        left = (each for each in self.needing_peers if each not in self.placed_by_us)
        return [each for each in left if not (each.targets and each.claim.selected_node)]


def _annotations_count(volume: NewVolume) -> bool:
    """A populator's helper is provisioned in its claim's place, with annotations of its own."""
    return not claim_annotations.are_skipped(volume.claim) and not volume.claim.populated
