"""doctor's checks for the nodes and classes of a driver that published capacity does not cover."""

from collections import defaultdict
from collections.abc import AsyncIterator

from extender.engine.messages import some_of
from extender.kube.resources import Resource
from extender.pods.drivers.csi_capacity import quirks
from extender.pods.drivers.csi_capacity.records import FIGURES
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.findings import Finding, kubectl, list_if_any, replace_class
from extender.pods.volumes.ties import outage_of

CSI_NODES = Resource("CSINode", "storage.k8s.io/v1", "csinodes")


async def silent_nodes(state: CsiCapacityState) -> AsyncIterator[Finding]:
    """Nodes on which a driver has registered, and for which none of its classes has a figure."""
    context = state.storage.context
    covered: dict[str, set[str]] = defaultdict(set)
    for name, storage_class in state.storage.classes.items():
        # A class with no figure at all has a finding of its own.
        for figure in state.figures_by_class[name].values() if name in state.pools else ():
            nodes = context.node_labels.within((figure.nodes,)) if figure.nodes else ()
            covered[storage_class.provisioner].update(nodes)
    silent = defaultdict(list)
    for each in await list_if_any(context.client, CSI_NODES.path(), "items") if covered else ():
        node = each.child("metadata").text("name")
        for driver in (entry.text("name") for entry in each.child("spec").children("drivers")):
            if driver in covered and node not in covered[driver] and not outage_of(node, context):
                silent[driver].append(node)
    for driver, names in sorted(silent.items()):
        message = (
            f"{driver} runs on {some_of(sorted(names))} but publishes no capacity there, so no new "
            "volume goes there. Check the node's pool, and the log of the driver's provisioner"
        )
        yield Finding(message, kubectl("get", FIGURES.plural, "-A", "-o", "wide"), "warning")


async def immediate_classes(state: CsiCapacityState) -> AsyncIterator[Finding]:
    for name, storage_class in sorted(state.storage.classes.items()):
        driver = storage_class.provisioner
        ignored = driver in state.ignored or "*" in state.ignored
        if quirks.quirks_of(driver).local and not storage_class.waits_for_pod and not ignored:
            message = (
                f"StorageClass {name} has volumeBindingMode: Immediate, so {driver} makes its "
                "volumes on nodes where their pods may not fit. Use WaitForFirstConsumer"
            )
            yield Finding(message, replace_class(name))
