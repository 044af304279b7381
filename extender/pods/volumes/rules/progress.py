"""When no room may be reserved for a claim, however much is free."""

from collections.abc import Iterator

from extender.engine.plugins import FilterKind, NodeFilter
from extender.engine.rules import Stage, rule
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.reasons import not_yet, refusal
from extender.pods.volumes.reservations.handover import QUIET_PERIOD_OVER


@rule(
    "starting",
    requires="The quiet period after start-up is over",
    waits_for="earlier placements to show",
    remedy="nothing",
    stage=Stage.DATA,
)
def starting(cycle: CycleState) -> Iterator[NodeFilter]:
    if cycle.reservations.in_quiet_period and cycle.demand.new:
        cycle.wake_on(QUIET_PERIOD_OVER)
        why = "the extender has just started, and waits for earlier placements to show"
        reason = not_yet(starting, [each.claim for each in cycle.demand.new], why)
        yield NodeFilter(cycle.index.nowhere(), reason, FilterKind.PROVISIONAL)


@rule(
    "stalled",
    requires="The claim is not resting after holds that went unused",
    waits_for="its next attempt",
    remedy="see why kube-scheduler cannot update the claim",
    stage=Stage.DATA,
)
def stalled(cycle: CycleState) -> Iterator[NodeFilter]:
    for new in cycle.demand.new:
        if not (allowance := cycle.reservations.allowance_of(new.name)):
            continue
        cycle.result.one_node_only |= allowance.is_likely_to_fail(errored=cycle.pod.errored)
        if allowance.in_backoff(cycle.context.clock()):
            why = "the room that was held for it went unused, so other claims go first"
            yield NodeFilter(cycle.index.nowhere(), refusal(stalled, new.claim, why))
