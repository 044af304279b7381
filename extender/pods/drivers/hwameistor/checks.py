"""What doctor checks of HwameiStor."""

from collections.abc import AsyncIterator

from extender.engine.rules import Blocked
from extender.kube.indexes import name_of
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.drivers.hwameistor import unfinished_copies
from extender.pods.drivers.hwameistor.pools import NEARLY_FULL_PERCENT, pool_class
from extender.pods.drivers.hwameistor.records import (
    DISK_DRIVER,
    LVM_DRIVER,
    MIGRATE_STATE,
    MIGRATIONS,
)
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.framework.findings import Finding, kubectl, list_if_any

_KINDS_NEEDED_BY = {
    LVM_DRIVER: ("LocalStorageNode", "LocalVolume", "LocalVolumeReplica", "LocalVolumeGroup"),
    DISK_DRIVER: ("LocalDiskNode", "LocalDiskVolume"),
}
_ENDED = ("Completed", "Aborted", "Failed")
_DELETE = '{"spec":{"delete":true}}'
MOST_REPLICATED = 1000


async def crds(state: HwameiStorState) -> AsyncIterator[Finding]:
    """A missing kind matters only if a StorageClass depends on it."""
    missing = state.storage.context.cache.undefined()
    drivers = {each.provisioner for each in state.storage.classes}
    for driver in sorted(drivers & _KINDS_NEEDED_BY.keys()):
        if kinds := [kind for kind in _KINDS_NEEDED_BY[driver] if kind in missing]:
            message = f"a StorageClass uses {driver}, but there is no CRD for {', '.join(kinds)}"
            yield Finding(message, "kubectl apply -f PATH-TO-HWAMEISTOR/deploy/crds")


async def stray_pods(state: HwameiStorState) -> AsyncIterator[Finding]:
    context = state.storage.context
    if "default-scheduler" in context.options.scheduler_names:
        return
    for pod in context.pods:
        if pod.live and pod.scheduler == "default-scheduler":
            claims = state.storage.claims_of(pod)
            if any(state.provisioner_of(claim) in (LVM_DRIVER, DISK_DRIVER) for claim in claims):
                message = (
                    f"pod {pod.key} has a HwameiStor volume but uses the default scheduler. "
                    "Set schedulerName: hwameistor-scheduler in its template, then replace it"
                )
                fix = kubectl("delete", "pod", "-n", pod.namespace, name_of(pod.key))
                yield Finding(message, fix)


async def migrations(state: HwameiStorState) -> AsyncIterator[Finding]:
    listed = await list_if_any(state.storage.context.client, MIGRATIONS.path(), "items")
    under_way = {
        each.child("spec").text("volumeName")
        for each in listed
        if each.child("status").text("state") not in _ENDED
    }
    groups = {volume.group for name in under_way if (volume := state.volumes.get(name))} - {""}
    # A step marks its volumes before their migration exists. Resuming or cancelling it clears that.
    steps = (step for each in state.storage.persistent_volumes for step in each.moves)
    ours = {v.handle for s in steps if s.started and s.action == "migrate" for v in s.volumes}
    for name, volume in sorted(state.volumes.items()):
        if name in under_way or volume.group in groups or name in state.volumes.unreadable:
            continue
        if volume.has_unfinished_copy and not volume.deleting:
            yield unfinished_copies.finding(name, volume)
        elif volume.migrating and name not in ours:
            message = (
                f"volume {name} is marked as migrating, but its migration was aborted or is gone"
            )
            yield Finding(message, kubectl("annotate", "localvolume", name, f"{MIGRATE_STATE}-"))


async def mirrors(state: HwameiStorState) -> AsyncIterator[Finding]:
    storage = state.storage
    model, index = storage.context.model, storage.index
    for pod in sorted(storage.context.pods, key=lambda pod: pod.key):
        others = sorted(storage.replica_nodes(pod) - {pod.node}) if pod.node and pod.live else []
        if not others:
            continue
        try:
            filters = list(model.filters(pod, NoWorkLimit()))
        except Blocked:
            continue
        failed = [next((f for f in filters if not f.passes[index.find(n)]), None) for n in others]
        if all(failed):
            causes = (f"{n}: {f.refusal.reason}" for n, f in zip(others, failed, strict=True) if f)
            message = (
                f"pod {pod.key} could not fail over from {pod.node} to a mirror of its data. "
                f"{'; '.join(causes)}. Clear that, or migrate the mirror to where the pod can run"
            )
            yield Finding(message, kubectl("describe", "node", *others), "warning")


async def thin_pools(state: HwameiStorState) -> AsyncIterator[Finding]:
    for node, status in sorted(state.nodes.items()):
        for name, pool in sorted(status.pools.items()):
            if pool.thin_percent < NEARLY_FULL_PERCENT:
                continue
            full = pool.thin_percent >= 100
            effect = "Writes to its volumes fail" if full else "At 100% writes to its volumes fail"
            message = (
                f"the {pool_class(name)} thin pool of node {node} is "
                f"{'physically' if full else 'nearly'} full: {pool.thin_data_percent:g}% of its "
                f"data space and {pool.thin_metadata_percent:g}% of its metadata space are used. "
                f"{effect}. Extend it with a ThinPoolClaim, or delete thin volumes or snapshots"
            )
            yield Finding(
                message, kubectl("get", "thinpoolclaims"), "failure" if full else "warning"
            )


async def volumes(state: HwameiStorState) -> AsyncIterator[Finding]:
    context = state.storage.context
    awaited = {claim.future_volume for claim in context.claims}
    awaited |= {each.handle for each in state.storage.persistent_volumes}
    for name, volume in sorted(state.volumes.items()):
        not_provisioned = volume.not_provisioned and not volume.deleting and not volume.dataset
        if not_provisioned and name.startswith("pvc-") and name not in awaited:
            message = (
                f"LocalVolume {name} was never made, and its claim is gone. "
                "The controller goes on trying, and would take the room from another claim"
            )
            fix = kubectl("patch", "localvolume", name, "--type=merge", "-p", _DELETE)
            yield Finding(message, fix, "warning")
    count = sum(volume.replicas > 1 or volume.convertible for volume in state.volumes)
    if count >= MOST_REPLICATED * 0.95:
        message = (
            f"there are {count:,} replicated or convertible volumes, "
            f"and HwameiStor makes no more than {MOST_REPLICATED:,}"
        )
        yield Finding(message, kubectl("get", "localvolumes"), "warning")
