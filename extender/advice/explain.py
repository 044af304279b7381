"""Where a pod can run, and what it waits for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from extender.advice.causes import Cause, causes_of, sole_obstacles
from extender.advice.fit import fit, judge_planned
from extender.advice.manifests.workloads import Workload
from extender.advice.pending import (
    known_schedulers,
    node_name_cause,
    pinned_cause,
    scheduler_cause,
    though_it_fits,
)
from extender.advice.simulation import Simulation
from extender.advice.unchecked_space import unchecked_for_new_volumes
from extender.engine.spelling import suggestion
from extender.engine.verdicts import Verdict, verdicts_of
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.pods.cluster.pod import Pod
from extender.pods.scheduling.data_node_causes import plainly
from extender.pods.simulation.placement import Judgement
from extender.pods.volumes.stuck_pods import unprovisionable_claim
from extender.pods.volumes.ties import common_nodes, ties_of


@dataclass(frozen=True, slots=True)
class Explanation:
    pod: str
    node: str
    can_run: bool
    cause: Cause | None
    """The one that `pending` gives first. A pod can have one although some nodes pass."""
    alternatives: list[Cause]
    """Other causes, each of which is all that keeps it off some node."""
    verdicts: list[Verdict]
    pinned_claims: list[dict[str, str]]
    notes: list[str]


async def explain_pod(simulation: Simulation, namespace: str, name: str) -> Explanation:
    """One that runs is judged as if it were scheduled again."""
    pods = simulation.context.pods
    if not (pod := pods.get(key := f"{namespace}/{name}")):
        if problem := pods.unreadable.get(key):
            raise CommandError(f"pod {key} cannot be read: {problem}")
        names = (name_of(pod.key) for pod in pods if pod.namespace == namespace)
        hint = suggestion(name, names, most=None)
        raise CommandError(f"there is no pod {name} in namespace {namespace}{hint}")
    stuck_claim = unprovisionable_claim(pod, simulation.service.volumes.storage)
    judgement = await simulation.judge(simulation.unassign(pod))
    explanation = _explanation(pod, judgement, simulation)
    if stuck_claim:
        cause = node_name_cause(pod, stuck_claim)
        return replace(explanation, can_run=False, cause=cause, alternatives=[])
    if pod.waiting and explanation.can_run:
        return replace(explanation, cause=though_it_fits(pod, judgement, simulation))
    return explanation


async def explain_workloads(
    simulation: Simulation, workloads: Sequence[Workload]
) -> list[Explanation]:
    """The first pod of each, with the room that those before it would leave."""
    firsts = {each.pods[0].pod.key for each in workloads}
    explained: dict[str, Explanation] = {}

    def keep(pod: Pod, judgement: Judgement) -> None:
        if pod.key in firsts:
            explanation = _explanation(pod, judgement, simulation)
            cause = explanation.cause or _misspelt_scheduler(pod, judgement, simulation)
            explained[pod.key] = replace(explanation, cause=cause)

    wanted = [planned for each in workloads if not each.idle for planned in each.pods]
    placed = {each.pod for each in await fit(wanted, simulation, keep) if each.node}
    explanations = []
    for workload in workloads:
        first, count = workload.pods[0], len(workload.pods)
        if workload.idle:
            keep(first.pod, await judge_planned(first, simulation))
        explanation = replace(explained[first.pod.key], pod=workload.key)
        if count > 1:
            fitting = sum(each.pod.key in placed for each in workload.pods)
            explanation.notes.append(
                f"only the first of its {count} pods is judged here; "
                f"{fitting} of them fit, as `extender fit` shows"
            )
        explanations.append(explanation)
    return explanations


def _misspelt_scheduler(pod: Pod, judgement: Judgement, simulation: Simulation) -> Cause | None:
    """The pod has not waited yet, so a name that is like no known one may be a real scheduler's."""
    misspelt = suggestion(pod.scheduler, known_schedulers(simulation), 0.8)
    return scheduler_cause(pod, judgement, simulation) if misspelt else None


def _explanation(pod: Pod, judgement: Judgement, simulation: Simulation) -> Explanation:
    found = verdicts_of(
        judgement.decision, simulation.all_nodes(), simulation.context.index, simulation.advice
    )
    verdicts = [replace(each, reason=plainly(each.reason)) for each in found]
    own = {use.key for use in pod.claims}
    volumes = simulation.service.volumes
    pinned = [each for each in volumes.reports.pinned_claims() if each.claim.key in own]
    causes = [pinned_cause(each) for each in pinned[:1]]
    causes += [] if judgement.passes else causes_of(judgement, simulation, pod)
    alternatives = []
    if any(each.names_nodes for each in causes):  # Only the nodes that have its data matter.
        with_data = set(common_nodes(ties_of(pod, volumes)))
        verdicts.sort(key=lambda each: with_data.isdisjoint(node.name for node in each.nodes))
    elif causes and not pinned:
        by_remedy: dict[str, Cause] = {causes[0].remedy: causes[0]}
        for each in sole_obstacles(judgement, simulation):
            by_remedy.setdefault(each.remedy, each)
        alternatives = list(by_remedy.values())[1:]
    passing = [node.name for each in verdicts if each.passes for node in each.nodes]
    return Explanation(
        pod=pod.key,
        node=pod.node,
        can_run=not causes,
        cause=causes[0] if causes else None,
        alternatives=alternatives,
        verdicts=verdicts,
        pinned_claims=[{"message": each.message, "fix": each.fix} for each in pinned],
        notes=[*judgement.notes, *unchecked_for_new_volumes(judgement, passing, volumes.storage)],
    )
