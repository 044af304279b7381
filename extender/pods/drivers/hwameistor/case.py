"""One pod's HwameiStor volumes, as this driver's rules see them."""

from extender.engine.nodes import Mask
from extender.pods.drivers.hwameistor.annotator import Annotator
from extender.pods.drivers.hwameistor.controller import ControllerView
from extender.pods.drivers.hwameistor.planning import NewDisk, NewLvmVolume
from extender.pods.drivers.hwameistor.records import DISK_DRIVER, LVM_DRIVER
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.volume import ExistingVolume, NewVolume


class HwameiStorCase:
    def __init__(
        self,
        common: VolumeCase,
        state: HwameiStorState,
        annotator: Annotator,
        controller: ControllerView,
    ) -> None:
        self.common = common
        self.lookup = common.lookup
        self.index = common.index
        self.state = state
        self.annotator = annotator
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
