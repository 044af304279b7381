"""Claims that will not get the volume, or the size, that they ask for."""

from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from extender.advice.inspection import Inspection
from extender.engine.messages import clipped, some_of
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.indexes import namespace_of
from extender.kube.quantity import format_bytes
from extender.kube.resources import CLAIMS
from extender.pods.cluster.claims import Claim
from extender.pods.framework.findings import Finding, kubectl, replace_class
from extender.pods.simulation.claim_filters import NO_PROVISIONER
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.records import PersistentVolume
from extender.pods.volumes.ties import outage_of, ties_of_claim

_RESIZE_ERRORS = ("ControllerResizeError", "NodeResizeError")


async def expansions(inspection: Inspection) -> AsyncIterator[Finding]:
    volumes = inspection.service.volumes
    for key, claim in sorted(volumes.storage.claims.items()):
        volume = volumes.storage.persistent_volumes.get(claim.volume_name)
        if not volume or claim.size <= volume.size or claim.phase != "Bound":
            continue
        why = "; ".join(_obstacles_to_growth(claim, volume, volumes))
        if why := why or await _resize_error(inspection.client, claim):
            sizes = f"from {format_bytes(volume.size)} to {format_bytes(claim.size)}"
            yield Finding(f"claim {key} cannot grow {sizes}: {why}", _describe(claim))


def _obstacles_to_growth(
    claim: Claim, volume: PersistentVolume, volumes: VolumePlugin
) -> Iterator[str]:
    storage = volumes.storage
    planned, placed = volumes.planner.planned_volume(claim), storage.placed_volume(volume.handle)
    if not planned:
        return
    # The driver's own object shows new space before the PersistentVolume does.
    kind, has = (
        (placed.pool, placed.size - placed.growth) if placed else (planned.pool, volume.size)
    )
    for tie in ties_of_claim(claim, volumes):
        # Every replica has to grow, but a pool that nodes share can be reached through any.
        for node in tie.nodes if placed or len(tie.nodes) == 1 else ():
            pool = storage.pools_on(node).get(kind)
            if outage := outage_of(node, storage.context):
                yield f"its volume is on {node}, which is {outage}"
            elif not pool or pool.unlimited or kind.whole_disks:
                continue
            elif (short := planned.size - has - pool.free - pool.in_doubt) > 0:
                yield f"the {kind.label} pool of {node} is short of {format_bytes(short)}"


async def _resize_error(client: KubeClient, claim: Claim) -> str:
    """What the resizer or the kubelet has reported, if anything."""
    try:
        status = Fields(await client.get(CLAIMS.path(claim.key))).child("status")
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return ""
        raise
    for condition in status.children("conditions"):
        if condition.text("type") in _RESIZE_ERRORS:
            return clipped(condition.text("message") or condition.text("type"), 400)
    state = status.child("allocatedResourceStatuses").text("storage")
    return f"its status is {state}" if state.endswith(("Infeasible", "Failed")) else ""


async def away_from_source(inspection: Inspection) -> AsyncIterator[Finding]:
    """A populator copies its claim's selected node to a helper claim, whatever that restores."""
    volumes = inspection.service.volumes
    for key, claim in sorted(volumes.storage.claims.items()):
        if claim.volume_name or not (claim.selected_node and claim.source):
            continue
        for tie in ties_of_claim(claim, volumes):
            if claim.selected_node not in tie.nodes:
                who = f"claim {key}" + ", a volume populator's helper," * bool(claim.helps)
                message = (
                    f"{who} is stuck: its selected node is {claim.selected_node}, but its "
                    f"{tie.what} is on {some_of(tie.nodes)}. Give its pod a nodeSelector for "
                    "that node, and create the pod and its claim anew"
                )
                yield Finding(message, _describe(claim))
                break


async def static_classes(inspection: Inspection) -> AsyncIterator[Finding]:
    """Classes of hand-made local volumes. Each driver checks those that it provisions."""
    storage = inspection.service.volumes.storage
    local = {each.storage_class for each in storage.persistent_volumes if each.topology}
    for name, storage_class in sorted(storage.classes.items()):
        static = storage_class.provisioner == NO_PROVISIONER
        if static and name in local and not storage_class.waits_for_pod:
            message = (
                f"StorageClass {name} has volumeBindingMode: Immediate, so its claims are bound to "
                "local volumes before any node is chosen. Use WaitForFirstConsumer"
            )
            yield Finding(message, replace_class(name), "warning")


def _describe(claim: Claim) -> str:
    return kubectl("describe", "-n", namespace_of(claim.key), "pvc", claim.name)
