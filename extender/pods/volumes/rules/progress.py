"""When no room may be promised to a claim, however much is free."""

from collections.abc import Iterator

from extender.engine.plugins import Condition
from extender.pods.rules import Stage, rule
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.reservations.handover import QUIET_PERIOD_OVER


@rule(
    "starting",
    requires="The quiet period after start-up is over",
    waits_for="earlier placements to show",
    remedy="nothing",
    stage=Stage.DATA,
)
def starting(case: VolumeCase) -> Iterator[Condition]:
    if case.reservations.in_quiet_period and case.demand.new:
        case.wake_on(QUIET_PERIOD_OVER)
        why = "the extender has just started, and waits for earlier placements to show"
        reason = not_yet(starting, [each.claim for each in case.demand.new], why)
        yield Condition(case.index.nowhere(), reason, provisional=True)


@rule(
    "stalled",
    requires="The claim is not resting after holds that went unused",
    waits_for="its next attempt",
    remedy="see why kube-scheduler cannot update the claim",
    stage=Stage.DATA,
)
def stalled(case: VolumeCase) -> Iterator[Condition]:
    for new in case.demand.new:
        if not (allowance := case.reservations.allowance_of(new.name)):
            continue
        case.assessment.one_node_only |= allowance.is_likely_to_fail(errored=case.pod.errored)
        if allowance.in_backoff(case.context.clock()):
            why = "the room that was held for it went unused, so other claims go first"
            yield Condition(case.index.nowhere(), refusal(stalled, new.claim, why))
