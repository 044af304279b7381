"""What the storage controller asks of a volume with several replicas, and those that it places."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Blocked, Stage, rule
from extender.pods.cluster.affinity import AffinityAndTolerations
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.interning import NOTHING
from extender.pods.drivers.hwameistor import claim_annotations
from extender.pods.drivers.hwameistor.controller import spend_on
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.volumes.claim_writer import Changes, Edit, ObsoleteEdit
from extender.pods.volumes.reasons import blocked, not_yet, refusal
from extender.pods.volumes.rules.room import held


def wanted_on(claim: Claim, cycle: HwameiStorCycle) -> AffinityAndTolerations:
    """What the claim must say before it is provisioned for this pod. Raises Blocked."""
    has = claim_annotations.read(claim)
    spend_on(has, cycle.common.work)
    return has if claim.selected_node else cycle.common.pod.affinity.over(has)


def annotate(
    claim: Claim, real: AffinityAndTolerations, hostnames: Mapping[str, str] = NOTHING
) -> Edit:
    def changes(current: Claim) -> Changes:
        if current.uid != claim.uid or current.selected_node or current.volume_name:
            raise ObsoleteEdit
        return claim_annotations.changes(current, real, hostnames)

    return Edit(claim.key, changes)


def malformed(claims: Sequence[Claim], error: ValueError) -> Blocked:
    why = f"its affinity or tolerations annotation is malformed: {error}"
    return blocked(controller, claims, why)


def controller_refusals(
    claims: Sequence[Claim], replicas: int, accepted: Mask, with_room: Mask
) -> Iterator[NodeFilter]:
    cause = (
        "by its own reading of the pod's affinity and tolerations; "
        f"to have it ignore them, annotate the claim {claim_annotations.SKIP}=true"
    )
    why = f"HwameiStor's storage controller would not put a replica there, {cause}"
    yield NodeFilter(accepted, refusal(controller, claims, why))
    enough = np.count_nonzero(with_room & accepted) >= replicas
    why = (
        f"HwameiStor's storage controller would find too few nodes for {replicas} replicas, {cause}"
    )
    yield NodeFilter(accepted & enough, refusal(controller, claims, why))


@rule(
    "annotations",
    requires="A claim with several replicas names their nodes, and has the pod's tolerations",
    waits_for="the extender to write them",
    remedy="nothing, unless the reason says that the write failed",
)
def annotations(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    for volume in cycle.placed_by_controller:
        claim = volume.claim
        if claim.selected_node or claim_annotations.are_skipped(claim):
            continue
        # Another pod with the claim has passed, and the write would fail its cycle.
        if cycle.common.reservations.is_answered_for_others(volume.name, cycle.common.pod):
            continue
        if claim_annotations.changes(claim, wanted := wanted_on(claim, cycle)):
            cycle.common.prepare().edits.append(annotate(claim, wanted))
            why = "the extender is writing the pod's affinity and tolerations to the claim"
            yield cycle.common.until_prepared(annotations, [claim], why)


@rule(
    "controller",
    requires="The storage controller accepts the node, and enough others, for the replicas",
    waits_for="nodes that the storage controller accepts",
    remedy="spell out the pod's tolerations and affinity, or opt the claim out",
)
def controller(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    common = cycle.common
    for volume in cycle.placed_by_controller:
        claim = volume.claim
        if claim_annotations.are_skipped(claim) or not common.capacity:
            continue
        try:
            wanted = wanted_on(claim, cycle)
            accepted = cycle.controller.accepts(wanted, common.pod.namespace, common.work)
        except ValueError as error:
            raise malformed([claim], error) from error
        cycle.accepted[volume.name] = accepted
        yield from controller_refusals(
            [claim], volume.replicas, accepted, common.capacity.after_assumed
        )


@held.checked_by(Stage.LAST)
def peers_are_safe(cycle: HwameiStorCycle) -> Iterator[NodeFilter]:
    """The controller would overfill a node whose room we have reserved for others."""
    common, capacity = cycle.common, cycle.common.capacity
    if not cycle.placed_by_controller or not capacity:
        return
    # An older reservation is stuck, and must not stop every replicated claim.
    since = common.context.clock() - common.context.options.hold_timeout
    stuck = ~capacity.after_assumed & ~common.storage.ledger.reserved_since(since)
    reserved = capacity.by_status & ~capacity.after_tentative & ~stuck
    for volume in cycle.placed_by_controller:
        exposed = some(reserved & cycle.accepted.get(volume.name, reserved))
        # No signal tells of a reservation that has grown old.
        common.result.retry_on_timer |= exposed and some(capacity.after_assumed)
        why = "a replica could be put where the room is held for other claims"
        reason = not_yet(held, volume.claim, why)
        yield NodeFilter(common.everywhere(not exposed), reason, FilterKind.QUEUED)
