"""One pool of a driver: the objects that show its free space, and the nodes that draw on it."""

from dataclasses import dataclass, field

from extender.kube.selectors import Selector
from extender.pods.drivers.csi_capacity.estimate import FreeSpaceEstimate
from extender.pods.drivers.csi_capacity.quirks import DriverQuirks, Meaning
from extender.pods.drivers.csi_capacity.records import StorageCapacity
from extender.pods.volumes.volume import LARGEST_FIGURE, Pool

LVM_NODE = ""
"""The key of the estimate that follows the node's LVMNode. Any other is in `capacities` too."""


@dataclass(slots=True, eq=False)
class BackingPool:
    selector: Selector
    capacities: dict[str, StorageCapacity] = field(default_factory=dict)
    estimates: dict[str, FreeSpaceEstimate] = field(default_factory=dict)
    """One for each object, as the objects of one pool are not written in step."""
    nodes: dict[str, None] = field(default_factory=dict)
    used: int = 0
    """What its PersistentVolumes take."""
    ceiling: int = 1
    """The largest size that it has seemed to have."""

    @property
    def figure(self) -> int:
        return min(each.figure for each in self._current())

    @property
    def room(self) -> int:
        return min(each.room for each in self._current())

    def meaning(self, quirks: DriverQuirks) -> Meaning:
        if LVM_NODE in self.estimates:
            return Meaning.FREE_SPACE
        newest = (self.capacities[key] for key in self._newest())
        overcommits = any(each.largest_volume > each.free for each in newest)
        if overcommits and quirks.meaning is Meaning.FREE_SPACE and not quirks.fixed_maximum:
            return Meaning.MAYBE_THIN
        return quirks.meaning

    def report(self, *, bounded: bool) -> Pool:
        """`bounded` says that claims which add up to more than the figure are sure to fail."""
        estimates = self._current()
        room = likely = at_best = figure = min(each.figure for each in estimates)
        if bounded:
            room = min(each.room for each in estimates)
            likely = min(each.likely for each in estimates)
            at_best = min(each.at_best for each in estimates)
        total = min(likely + self.used, LARGEST_FIGURE)
        self.ceiling = max(self.ceiling, total, figure)
        return Pool(
            total,
            room,
            largest_volume=max(each.largest_volume for each in self.capacities.values()),
            ceiling=self.ceiling,
            nodes=len(self.nodes),
            in_doubt=at_best - room,
            counted_twice=likely - room,
            unlimited=not bounded,
        )

    def _newest(self) -> list[str]:
        """For each class, the key of the object that counts, of several that show this pool."""
        in_order = sorted(self.capacities.items(), key=lambda kv: (kv[1].written, -kv[1].free))
        return list({each.storage_class: key for key, each in in_order}.values())

    def _current(self) -> list[FreeSpaceEstimate]:
        """The estimates that count. The lowest of them is the pool's."""
        keys = [LVM_NODE] if LVM_NODE in self.estimates else self._newest()
        return [self.estimates[key] for key in keys]
