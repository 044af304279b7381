"""What doctor checks of the drivers that publish their capacity."""

from collections.abc import AsyncIterator

from extender.engine.spelling import suggestion
from extender.pods.drivers.csi_capacity import quirks
from extender.pods.drivers.csi_capacity.records import CSI_DRIVERS, FIGURES
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.findings import Finding, kubectl


async def capacity(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name, publishes in sorted(state.csi_drivers.items()):
        if quirks.quirks_of(name).local and not publishes and name not in state.ignored:
            message = (
                f"{name} does not publish its capacity, so no room is reserved for its claims. "
                "Turn on storage capacity tracking in its chart"
            )
            yield Finding(message, kubectl("get", CSI_DRIVERS.plural, name), "warning")
    for name in sorted(state.pools):
        if not state.figures_by_class[name]:
            message = f"no {FIGURES.kind} names StorageClass {name}, so its claims fit no node"
            yield Finding(message, kubectl("get", FIGURES.plural, "-A"), "warning")


async def shared_pools(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name in (each for group in state.storage.context.options.shared_pools for each in group):
        if name not in state.pools:
            hint = suggestion(name, state.pools)
            message = f"sharedPools names {name}, which is no StorageClass with published capacity"
            yield Finding(message + hint, kubectl("get", "storageclasses"), "warning")
