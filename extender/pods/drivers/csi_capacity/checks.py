"""What doctor checks of the drivers that publish their capacity."""

from collections import defaultdict
from collections.abc import AsyncIterator

from extender.engine.messages import some_of
from extender.engine.spelling import suggestion
from extender.kube.resources import Resource
from extender.pods.drivers.csi_capacity.quirks import LOCAL_DRIVERS
from extender.pods.drivers.csi_capacity.records import CSI_DRIVERS, STORAGE_CAPACITIES
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.findings import Finding, kubectl, list_if_any, replace_class
from extender.pods.volumes.ties import outage_of

CSI_NODES = Resource("CSINode", "storage.k8s.io/v1", "csinodes")


async def capacity(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name, publishes in sorted(state.csi_drivers.items()):
        if name in LOCAL_DRIVERS and not publishes and name not in state.ignored:
            message = (
                f"{name} does not publish its capacity, so no room is reserved for its claims. "
                "Turn on storage capacity tracking in its chart"
            )
            yield Finding(message, kubectl("get", CSI_DRIVERS.plural, name), "warning")
    for name in sorted(state.pools):
        if not state.capacities_by_class[name]:
            message = (
                f"no {STORAGE_CAPACITIES.kind} names StorageClass {name}, so its claims fit no node"
            )
            yield Finding(message, kubectl("get", STORAGE_CAPACITIES.plural, "-A"), "warning")


async def shared_pools(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name in (each for group in state.storage.context.options.shared_pools for each in group):
        if name not in state.pools:
            hint = suggestion(name, state.pools)
            message = f"sharedPools names {name}, which is no StorageClass with published capacity"
            yield Finding(message + hint, kubectl("get", "storageclasses"), "warning")


async def silent_nodes(state: CsiCapacityState) -> AsyncIterator[Finding]:
    """Nodes on which a driver has registered, and for which none of its classes has a figure."""
    context = state.storage.context
    covered: dict[str, set[str]] = defaultdict(set)
    for name, storage_class in state.storage.classes.items():
        # A class with no figure at all has a finding of its own.
        for each in state.capacities_by_class[name].values() if name in state.pools else ():
            nodes = context.node_labels.within((each.nodes,)) if each.nodes else ()
            covered[storage_class.provisioner].update(nodes)
    silent = defaultdict(list)
    for csi_node in await list_if_any(context.client, CSI_NODES.path(), "items") if covered else ():
        node = csi_node.child("metadata").text("name")
        for driver in (entry.text("name") for entry in csi_node.child("spec").children("drivers")):
            if driver in covered and node not in covered[driver] and not outage_of(node, context):
                silent[driver].append(node)
    for driver, names in sorted(silent.items()):
        message = (
            f"{driver} runs on {some_of(sorted(names))} but publishes no capacity there, so no new "
            "volume goes there. Check the node's pool, and the log of the driver's provisioner"
        )
        yield Finding(
            message, kubectl("get", STORAGE_CAPACITIES.plural, "-A", "-o", "wide"), "warning"
        )


async def immediate_classes(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name, storage_class in sorted(state.storage.classes.items()):
        driver = storage_class.provisioner
        ignored = driver in state.ignored or "*" in state.ignored
        if driver in LOCAL_DRIVERS and not storage_class.waits_for_pod and not ignored:
            message = (
                f"StorageClass {name} has volumeBindingMode: Immediate, so {driver} makes its "
                "volumes on nodes where their pods may not fit. Use WaitForFirstConsumer"
            )
            yield Finding(message, replace_class(name))
