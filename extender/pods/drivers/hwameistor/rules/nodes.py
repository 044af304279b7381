"""What a node's own status must say."""

from collections.abc import Iterator

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Stage, rule
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.pools import LvmPool, lvm_pool
from extender.pods.framework.plugin import UNREADABLE
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules.room import claims_by_pool, pool
from extender.pods.volumes.storage import NODE_STATES


@UNREADABLE.checked_by(Stage.NODE)
def readable(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for store, volumes in ((cycle.state.nodes, cycle.lvm), (cycle.state.disk_nodes, cycle.raw)):
        if volumes and store.unreadable:
            why = f"the {store.resource.kind} cannot be read; the extender's log has the cause"
            reason = refusal(UNREADABLE, [each.claim for each in volumes], why)
            yield NodeFilter(~cycle.index.only(store.unreadable), reason)


@rule(
    "node",
    requires="Its LocalStorageNode is not Offline, and Ready for a new volume. For a raw disk, its "
    "LocalDiskNode is Ready",
    waits_for="a Ready storage node",
    remedy="start HwameiStor's agent on the node",
    stage=Stage.NODE,
)
def node(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    state = cycle.state
    cycle.common.wake_on(NODE_STATES)
    if claims := [each.claim for each in cycle.lvm]:
        yield NodeFilter(state.present.values, refusal(node, claims, "no LocalStorageNode"))
        why = "the LocalStorageNode is Offline"
        yield NodeFilter(~state.offline.values, refusal(node, claims, why))
    if claims := [each.claim for each in cycle.raw]:
        yield NodeFilter(state.disks_ready.values, refusal(node, claims, "no Ready LocalDiskNode"))


@node.checked_by(Stage.DATA)
def ready(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    if claims := [each.claim for each in cycle.new]:
        why = "the LocalStorageNode is not Ready"
        yield NodeFilter(cycle.state.ready.values, refusal(node, claims, why))


@pool.checked_by(Stage.DATA)
def thin_pool(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    limits = cycle.common.storage.largest_volume
    for kind, claims in claims_by_pool(cycle.common):
        if isinstance(kind, LvmPool) and kind.thin:
            thick = lvm_pool(kind.name, False)
            why = f"no {thick.label} pool"
            yield NodeFilter(limits[thick.resource].values > 0, refusal(pool, claims, why))
            why = f"no {kind.label} pool with a size and a readable overProvisionRatio and usage"
            yield NodeFilter(limits[kind.resource].values > 0, refusal(pool, claims, why))


@rule(
    "thin-pool-full",
    requires="A new thin volume's pool has real space left, for data and for metadata",
    waits_for="real space in a thin pool",
    remedy="extend the thin pool with a ThinPoolClaim, or delete thin volumes or snapshots",
    stage=Stage.DATA,
)
def thin_pool_full(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for kind, claims in claims_by_pool(cycle.common):
        if isinstance(kind, LvmPool) and kind.thin:
            # Earlier rules have refused the nodes that lack the pool or are not Ready.
            usable = cycle.common.storage.ready[kind.resource].values
            why = f"the {kind.label} pool is physically full, so writes would fail"
            yield NodeFilter(usable, refusal(thin_pool_full, claims, why))


@rule(
    "volume-count",
    requires="The pool has a volume slot for each new claim",
    waits_for="a free volume slot",
    remedy="delete volumes or snapshots",
    stage=Stage.ROOM,
)
def volume_count(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for kind, claims in claims_by_pool(cycle.common):
        if isinstance(kind, LvmPool) and (capacity := cycle.common.capacity):
            slots = capacity.rooms[kind.slots]
            why = f"the {lvm_pool(kind.name, False).label} pool has reached its volume count limit"
            yield NodeFilter(slots.fits(slots.after_assumed), refusal(volume_count, claims, why))
