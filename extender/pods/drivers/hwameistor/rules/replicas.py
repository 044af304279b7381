"""A new volume with several replicas, whose other nodes the storage controller picks."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from extender.engine.budget import AT_ONCE, Awaited
from extender.engine.nodes import some
from extender.engine.plugins import Condition, Verb
from extender.engine.signals import Clock
from extender.kube.resources import CLAIMS
from extender.pods.claims import Claim
from extender.pods.drivers.hwameistor import claim_annotations
from extender.pods.drivers.hwameistor.annotator import Annotator
from extender.pods.drivers.hwameistor.case import HwameiStorCase
from extender.pods.drivers.hwameistor.controller import spend_on
from extender.pods.pod import Pod
from extender.pods.rules import Stage, rule
from extender.pods.volumes.reasons import blocked, not_yet, refusal
from extender.pods.volumes.rules.room import held


@rule(
    "annotations",
    requires="A claim with several replicas has the pod's affinity and tolerations",
    waits_for="the extender to write them",
    remedy="nothing, unless the reason says that the write failed",
    self_solving=True,
)
def annotations(case: HwameiStorCase) -> Iterator[Condition]:
    annotator, common = case.annotator, case.common
    for claim in (each.claim for each in case.needing_peers):
        if claim.selected_node or claim_annotations.are_skipped(claim):
            continue
        has = claim_annotations.read(claim)
        spend_on(has, common.work)
        if annotator.wanted_on(claim, common.pod) != has:
            write = partial(_write, annotator, claim, common.pod, common.context.clock)
            common.requests.append(write)
            why = "waiting for the pod's affinity and tolerations to be written to the claim"
            if failure := annotator.failures.get(claim.key):
                why += f", which failed: {failure}"
            yield Condition(case.index.nowhere(), refusal(annotations, claim, why), unanswered=True)


def _write(annotator: Annotator, claim: Claim, pod: Pod, clock: Clock, verb: Verb) -> list[Awaited]:
    annotator.write_now(claim, pod)
    # Passing filter just after a write would fail the cycle. preempt has no cycle to fail.
    return [Awaited((CLAIMS.kind, claim.key), clock() + AT_ONCE)] if verb is Verb.PREEMPT else []


@rule(
    "controller",
    requires="The storage controller accepts the node, and enough others, for the replicas",
    waits_for="nodes that the storage controller accepts",
    remedy="spell out the pod's tolerations and affinity, or opt the claim out",
)
def controller(case: HwameiStorCase) -> Iterator[Condition]:
    common, pod = case.common, case.common.pod
    # A group's nodes are inherited without a check.
    if common.replicas_within is not None or not common.capacity:
        return
    for volume in case.needing_peers:
        claim = volume.claim
        if claim_annotations.are_skipped(claim):
            continue
        try:
            wanted = case.annotator.wanted_on(claim, pod)
            accepted = case.controller.accepts(wanted, pod.namespace, common.work)
        except ValueError as error:
            why = f"its affinity or tolerations annotation is malformed: {error}"
            raise blocked(controller, claim, why) from error
        case.accepted[volume.name] = accepted
        cause = (
            "by its own reading of the pod's affinity and tolerations; "
            f"to have it ignore them, annotate the claim {claim_annotations.SKIP}=true"
        )
        why = f"HwameiStor's storage controller would not put a replica there, {cause}"
        yield Condition(accepted, refusal(controller, claim, why))
        enough = np.count_nonzero(common.capacity.after_charges & accepted) >= volume.replicas
        too_few = f"too few nodes for {volume.replicas} replicas"
        why = f"HwameiStor's storage controller would find {too_few}, {cause}"
        yield Condition(accepted & enough, refusal(controller, claim, why))


@held.checked_by(Stage.LAST)
def peers_are_safe(case: HwameiStorCase) -> Iterator[Condition]:
    """The controller would overfill a node whose room we have promised away."""
    common, capacity = case.common, case.common.capacity
    if not case.needing_peers or not capacity:
        return
    # An older charge is stuck, and must not stop every replicated claim.
    since = common.context.clock() - common.context.options.hold_timeout
    stuck = ~capacity.after_charges & ~common.storage.ledger.charged_since(since)
    promised = capacity.by_status & ~capacity.after_holds & ~stuck
    for volume in case.needing_peers:
        exposed = some(promised & case.accepted.get(volume.name, promised))
        # No signal tells of a charge that has grown old.
        common.assessment.retry_on_timer |= exposed and some(capacity.after_charges)
        why = "a replica could be put where the room is held for other claims"
        reason = not_yet(held, volume.claim, why)
        yield Condition(common.everywhere(not exposed), reason, provisional=True)
