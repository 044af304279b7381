"""What doctor checks of the nodes' capacity annotations."""

from collections.abc import AsyncIterator, Iterator

from extender.engine.messages import some_of
from extender.engine.spelling import suggestion
from extender.kube.quantity import format_bytes
from extender.pods.cluster.nodes import CAPACITY_ANNOTATION
from extender.pods.drivers.local_path.pools import LocalPools, makes_folders
from extender.pods.drivers.local_path.sizes import parse_sizes
from extender.pods.framework.findings import Finding, kubectl, replace_class
from extender.pods.volumes.stray_pods import stray_pods

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"


async def annotations(pools: LocalPools) -> AsyncIterator[Finding]:
    storage = pools.storage
    for node, problem in sorted(pools.malformed.items()):
        message = f"node {node} takes no new volumes: in its {CAPACITY_ANNOTATION}, {problem}"
        yield Finding(message, kubectl("edit", "node", node))
    for name, naming in sorted(pools.named_by.items()):
        if not (nodes := sorted(naming.keys() - pools.malformed.keys())):
            continue
        if name not in pools.classes:
            why = "there is no such class" + suggestion(name, dict(storage.classes.items()))
            if storage.classes.get(name):
                why = "it is Immediate, static or ignored, or its driver reports its capacity"
            message = f"the size of StorageClass {name} on {some_of(nodes)} has no effect: {why}"
            yield Finding(message, kubectl("edit", "node", nodes[0]), "warning")
            continue
        for node in nodes:
            record, used = storage.context.nodes.get(node), pools.used[name, node]
            if record and used > (size := parse_sizes(record.class_sizes).by_class[name]):
                message = (
                    f"the volumes of StorageClass {name} on {node} add up to {format_bytes(used)}, "
                    f"above its size of {format_bytes(size)}"
                )
                yield Finding(message, "extender capacity", "warning")
        for finding in _nodes_without_size(pools, name):
            yield finding
    async for finding in stray_pods(storage, pools.classes.keys() & pools.named_by.keys()):
        yield finding


def _nodes_without_size(pools: LocalPools, name: str) -> Iterator[Finding]:
    """For a class that has a size on other nodes. Leaves out those that get none of its volumes."""
    context, topology = pools.storage.context, pools.classes[name].topology
    allowed = set(context.node_labels.within(topology)) if topology else None
    annotated = pools.named_by[name].keys() | pools.malformed.keys()
    without = {
        node: record
        for node, record in context.nodes.items()
        if node not in annotated
        and (allowed is None or node in allowed)
        and (pools.used[name, node] or all(taint.key != CONTROL_PLANE for taint in record.taints))
    }
    if nodes := sorted(without):
        message = (
            f"StorageClass {name} has a size on some nodes, but none on {some_of(nodes)}, where "
            "its volumes can fill the disk. Give each a size, or 0 to keep new volumes off it"
        )
        others = without[nodes[0]].class_sizes.strip(", ")
        sizes = ",".join(filter(None, [others, f"{name}=SIZE"]))
        fix = kubectl("annotate", "--overwrite", "node", nodes[0], f"{CAPACITY_ANNOTATION}={sizes}")
        yield Finding(message, fix, "warning")


async def immediate_classes(pools: LocalPools) -> AsyncIterator[Finding]:
    for name, storage_class in sorted(pools.storage.classes.items()):
        provisioner = storage_class.provisioner
        ignored = provisioner in pools.storage.context.options.ignored_drivers
        if makes_folders(provisioner) and not storage_class.waits_for_pod and not ignored:
            message = (
                f"StorageClass {name} has volumeBindingMode: Immediate, so {provisioner} is given "
                "no node for its volumes. Use WaitForFirstConsumer"
            )
            yield Finding(message, replace_class(name), "warning")
