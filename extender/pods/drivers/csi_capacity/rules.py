"""This driver's own rules. kube-scheduler has these too; with them, explain agrees with it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from extender.engine.nodes import Values
from extender.engine.plugins import NodeFilter
from extender.engine.rules import Rule, Stage
from extender.kube.quantity import format_bytes
from extender.pods.drivers.csi_capacity import quirks
from extender.pods.drivers.csi_capacity.pools import limits_changed
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules import location, room
from extender.pods.volumes.volume import LARGEST_FIGURE


class CsiCapacityCycle(NamedTuple):
    common: CycleState
    state: CsiCapacityState


@location.replica.checked_by(Stage.DATA)
def node_affinity(cycle: CsiCapacityCycle) -> Iterator[NodeFilter]:
    return location.within_node_affinity(cycle.common, cycle.state.provisioners)


@room.size.checked_by(Stage.LAST)
def largest_volume(cycle: CsiCapacityCycle) -> Iterator[NodeFilter]:
    for each in cycle.common.demand.new:
        claim, name = each.claim, each.claim.storage_class
        # Once it has a node, the figure may have fallen by the claim itself.
        if (pools := cycle.state.pools.get(name)) and not claim.selected_node:
            cycle.common.wake_on(limits_changed(name))
            limits = pools.largest_volume[name].values
            size = min(quirks.size_for(claim, pools.classes[name]), LARGEST_FIGURE + 1)
            why = f"larger than the largest volume that StorageClass {name} can have there"
            reason = refusal(room.size, claim, why)
            yield NodeFilter(limits >= size, reason, figures=partial(_figures, size, limits))


def _figures(size: int, limits: Values, at: int) -> str:
    largest = int(limits[at])
    return f"needs {format_bytes(size)}, at most {format_bytes(largest)}" if largest < size else ""


RULES: Sequence[Rule[CsiCapacityCycle]] = [node_affinity, largest_volume]
