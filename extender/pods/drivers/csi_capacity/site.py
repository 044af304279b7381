"""One pool of a driver: the objects that show its free space, and the nodes that draw on it."""

from dataclasses import dataclass, field

from extender.kube.selectors import Selector
from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate
from extender.pods.drivers.csi_capacity.records import StorageCapacity

LVM_NODE = ""
"""The key of the estimate that follows the node's LVMNode. Any other is a figure's key."""


@dataclass(slots=True, eq=False)
class Site:
    selector: Selector
    figures: dict[str, StorageCapacity] = field(default_factory=dict)
    estimates: dict[str, FreeSpaceEstimate] = field(default_factory=dict)
    """One for each object, as the objects of one pool are not written in step."""
    nodes: dict[str, None] = field(default_factory=dict)
    used: int = 0
    ceiling: int = 1

    def newest(self) -> dict[str, str]:
        """By class: the key of the figure that counts, of several that show this pool."""
        keys = sorted(self.figures, key=lambda k: (self.figures[k].written, -self.figures[k].free))
        return {self.figures[key].storage_class: key for key in keys}

    def current(self) -> list[FreeSpaceEstimate]:
        """The estimates that count. The lowest of them is the pool's."""
        keys = [LVM_NODE] if LVM_NODE in self.estimates else self.newest().values()
        return [self.estimates[key] for key in keys]
