"""The waiting pods, grouped by what they wait for."""

from collections import defaultdict
from dataclasses import dataclass, replace

from extender.advice.causes import Cause, causes_of
from extender.advice.priorities import (
    Priorities,
    has_local_data,
    read_priorities,
)
from extender.advice.simulation import Simulation
from extender.advice.stuck_pods import bypassing_the_scheduler, never_provisioned
from extender.engine.spelling import suggestion
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.scheduling.places.plugin import PLACE, WHOSE
from extender.pods.simulation.placement import Judgement
from extender.pods.volumes.reservations.reports import Pinned
from extender.pods.volumes.stuck_pods import BELONG_TO_THEIR_NODE
from extender.pods.volumes.ties import common_nodes, ties_of

_WITH_NODE_NAME = (
    "a volume that will never be provisioned",
    "use a nodeSelector on kubernetes.io/hostname instead of nodeName",
)


@dataclass(frozen=True, slots=True)
class Waiting:
    pod: str
    cause: str
    causes: list[Cause]
    """The first is the one that it is grouped by."""


@dataclass(frozen=True, slots=True)
class Group:
    cause: str
    waits_for: str
    remedy: str
    pods: list[str]


async def pending(simulation: Simulation, namespace: str) -> list[Waiting]:
    """Of all namespaces if none is given. Each is judged alone, against the cluster as it is."""
    context, found = simulation.context, []
    pods = [pod for pod in context.pods if pod.waiting and namespace in ("", pod.namespace)]
    pinned = {each.claim.key: each for each in simulation.service.volumes.reports.pinned_claims()}
    priorities = None
    for number, pod in enumerate(sorted(pods, key=lambda pod: pod.key)):
        simulation.inspection.progress.text = f"judging pod {number} of {len(pods)}"
        judgement = await simulation.judge_alone(pod)
        causes = [pinned_cause(pinned[use.key]) for use in pod.claims if use.key in pinned]
        causes += [] if judgement.passes else causes_of(judgement, simulation, pod)
        causes = causes or [though_it_fits(pod, judgement, simulation) or _unknown(judgement)]
        if causes[0].names_nodes and causes[0].rule in ("cpu", "memory"):
            priorities = priorities or await read_priorities(simulation.inspection.client)
            if await _lacks_only_priority(pod, priorities, simulation):
                remedy = (
                    f"set {priorities.to_give} and delete the waiting pod, so that its successor "
                    "preempts the pods there; or move them away"
                )
                causes[0] = replace(causes[0], remedy=remedy)
        found.append(Waiting(pod.key, causes[0].rule, causes))
    for pod, claim in bypassing_the_scheduler(simulation.service.volumes.storage):
        if namespace in ("", pod.namespace):
            cause = node_name_cause(pod, claim)
            found.append(Waiting(pod.key, cause.rule, [cause]))
    return found


def grouped(waiting: list[Waiting]) -> list[Group]:
    """The largest first."""
    by_cause = defaultdict(list)
    for each in waiting:
        by_cause[each.cause, each.causes[0].remedy].append(each)
    groups = [
        Group(cause, pods[0].causes[0].waits_for, remedy, [each.pod for each in pods])
        for (cause, remedy), pods in by_cause.items()
    ]
    return sorted(groups, key=lambda group: (-len(group.pods), group.cause))


async def _lacks_only_priority(pod: Pod, priorities: Priorities, simulation: Simulation) -> bool:
    """Whether preemption would get it its node with our class, and does not now.

    Pods that have only this node themselves do not count: evicting them strands them instead.
    """
    volumes = simulation.service.volumes
    evictable = [
        other
        for node in common_nodes(ties_of(pod, volumes))
        for other in simulation.model.pods_on(node)
        if other.owner_kind not in BELONG_TO_THEIR_NODE and not has_local_data(other, volumes)
    ]

    async def runs_with(priority: int) -> bool:
        if not (victims := [each for each in evictable if each.priority < priority]):
            return False
        with simulation.trial():
            for victim in victims:
                simulation.delete(victim)
            return (await simulation.judge_alone(pod)).passes

    return await runs_with(priorities.value) and not await runs_with(pod.priority)


def pinned_cause(claim: Pinned) -> Cause:
    reason = f"{claim.message}; to free it: {claim.fix}"
    return Cause(
        "pinned", reason, 1, "", "its claim to be freed", "run the commands that doctor gives"
    )


def node_name_cause(pod: Pod, claim: Claim) -> Cause:
    return Cause("node-name", never_provisioned(pod, claim), 1, "", *_WITH_NODE_NAME, True)


def though_it_fits(pod: Pod, judgement: Judgement, simulation: Simulation) -> Cause | None:
    """What keeps a pod waiting although some nodes pass, if that can be seen."""
    context, count = simulation.context, int(judgement.decision.passed.sum())
    claims = filter(None, (context.claims.get(use.key) for use in pod.claims))
    if not_provisioned := next((c for c in claims if c.selected_node and not c.volume_name), None):
        reason = (
            f"claim {not_provisioned.name} is being provisioned on {not_provisioned.selected_node}"
        )
        return Cause(
            "provisioning", reason, count, "", "its volume to be made", "see the claim's Events"
        )
    if WHOSE in pod.last_refusal:  # Only the running extender knows which places it keeps.
        reason = f"its room is kept for {WHOSE}"
        return Cause(PLACE.name, reason, count, "", PLACE.waits_for, PLACE.remedy)
    return scheduler_cause(pod, judgement, simulation)


def known_schedulers(simulation: Simulation) -> set[str]:
    return {*simulation.context.options.scheduler_names, "default-scheduler"}


def scheduler_cause(pod: Pod, judgement: Judgement, simulation: Simulation) -> Cause | None:
    known = known_schedulers(simulation)
    if not pod.scheduler or pod.scheduler in known:
        return None
    reason = f"it asks for the scheduler {pod.scheduler}{suggestion(pod.scheduler, known, 0.8)}"
    count = int(judgement.decision.passed.sum())
    return Cause(
        "scheduler", reason, count, "", "a scheduler of that name", "start it, or correct the name"
    )


def _unknown(judgement: Judgement) -> Cause:
    count = int(judgement.decision.passed.sum())
    reason = "nothing that was checked keeps it waiting"
    return Cause(
        "unknown", reason, count, "", "its turn, or something not checked", "see the pod's Events"
    )
