"""doctor's checks for migrations and expansions that HwameiStor will not finish.

Its controller has no time limit and no failed state: it writes a message, and retries for ever.
"""

import re
from collections.abc import AsyncIterator

from extender.engine.messages import clipped
from extender.kube.fields import Fields
from extender.kube.informer import PAGE_TIMEOUT
from extender.kube.quantity import format_bytes
from extender.pods.drivers.hwameistor.pools import lvm_pool
from extender.pods.drivers.hwameistor.records import MIGRATIONS, REPLICAS
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.framework.context import Context
from extender.pods.framework.findings import Finding, Level, kubectl, list_if_any
from extender.pods.volumes.ties import outage_of

START_SECONDS = 60
"""A controller that runs has written a state or a message by then."""
SLOW_SECONDS = 3600
"""A large volume can take longer, so age alone is only a warning."""
_ENDED = ("Completed", "Aborted")
_ERROR = re.compile(r"fail|error|invalid|not found|can't|cannot|no valid", re.IGNORECASE)
_PROGRESS = "In progress"
_ABORT = '{"spec":{"abort":true}}'


async def migrations(state: HwameiStorState) -> AsyncIterator[Finding]:
    context = state.storage.context
    listed = await list_if_any(context.client, MIGRATIONS.path(), "items")
    listed = [each for each in listed if each.child("status").text("state") not in _ENDED]
    now = await context.client.time() if listed else 0
    busy = any(each.child("status").text("state") not in ("", "Failed") for each in listed)
    for migration in listed:
        metadata, status = migration.child("metadata"), migration.child("status")
        age = now - metadata.moment("creationTimestamp")
        if not (trouble := _trouble(migration, age, context, busy=busy)):
            continue
        name, volume = metadata.text("name"), migration.child("spec").text("volumeName")
        message = f"LocalVolumeMigrate {name} of volume {volume} {trouble[0]}"
        if said := status.text("message"):
            message += f". The controller says: {clipped(said, 400)}"
        # Once it has a state, an abort can leave a half-copied replica behind.
        fix = kubectl("describe", "localvolumemigrate", name)
        if not status.text("state") and trouble[1] == "failure":
            fix = kubectl("patch", "localvolumemigrate", name, "--type=merge", "-p", _ABORT)
        yield Finding(message, fix, trouble[1])


def _trouble(
    migration: Fields, age: float, context: Context, *, busy: bool
) -> tuple[str, Level] | None:
    """`busy` says that some migration is under way. By default the others queue behind it."""
    status = migration.child("status")
    phase, said = status.text("state"), status.text("message")
    stuck = f"is stuck in {phase}" if phase else "cannot start"
    for node in (migration.child("spec").text("sourceNode"), status.text("targetNode")):
        if node and (outage := outage_of(node, context)):
            return f"{stuck}: node {node} is {outage}", "failure"
    if phase == "Failed":
        return "has failed", "failure"
    failing = _ERROR.search(said) and not said.startswith(_PROGRESS)
    if not phase and said and (failing or not busy):
        return "is rejected, and its volume's pod cannot start meanwhile", "failure"
    if not phase and not busy and age > START_SECONDS:
        return "has not been taken up by HwameiStor's controller", "failure"
    if failing:
        return stuck, "failure"
    if age > SLOW_SECONDS:
        return f"may be stuck: it is {phase or 'queued'} after {age // 60:.0f} minutes", "warning"
    return None


async def expansions(state: HwameiStorState) -> AsyncIterator[Finding]:
    """A mirror's expansion is not checked against the peer, and its failure leaves it Ready."""
    if not any(volume.replicas > 1 for volume in state.volumes):
        return
    lagging = []

    async def take(raw: object) -> None:
        replica = Fields(raw)
        spec, has = replica.child("spec"), replica.child("status").integer("allocatedCapacityBytes")
        volume = state.volumes.get(spec.text("volumeName"))
        if volume and volume.replicas > 1 and 0 < has < volume.size:
            lagging.append((spec.text("volumeName"), spec.text("nodeName"), has, volume))

    if state.replicas.count:
        await state.storage.context.client.list_page(REPLICAS.path(), {}, PAGE_TIMEOUT, take)
    for name, node, has, volume in sorted(lagging, key=lambda each: each[:2]):
        pool = state.storage.pools_on(node).get(lvm_pool(volume.pool, volume.thin))
        if pool and (short := volume.size - has - pool.free) > 0:
            message = (
                f"volume {name} cannot grow to {format_bytes(volume.size)}: its replica on {node} "
                f"has {format_bytes(has)}, and the pool there is short of {format_bytes(short)}"
            )
            yield Finding(message, kubectl("describe", "localvolume", name))
