"""Where a pod can run, and what it waits for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from extender.advice.causes import Cause, data_node_cause
from extender.advice.fit import fit, judge_planned
from extender.advice.manifests.workloads import Workload
from extender.advice.simulation import Simulation
from extender.engine.spelling import suggestion
from extender.engine.verdicts import Verdict, verdicts_of
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.pods.cluster.pod import Pod
from extender.pods.scheduling.data_node_causes import plainly
from extender.pods.simulation.placement import Judgement
from extender.pods.volumes.ties import common_nodes, ties_of


@dataclass(frozen=True, slots=True)
class Explanation:
    pod: str
    node: str
    can_run: bool
    cause: Cause | None
    """What is wrong on the nodes that have its data, if that is why it cannot run."""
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
    return _explanation(pod, await simulation.judge(simulation.unassign(pod)), simulation)


async def explain_workloads(
    simulation: Simulation, workloads: Sequence[Workload]
) -> list[Explanation]:
    """The first pod of each, with the room that those before it would leave."""
    firsts = {each.pods[0].pod.key for each in workloads}
    explained: dict[str, Explanation] = {}

    def keep(pod: Pod, judgement: Judgement) -> None:
        if pod.key in firsts:
            explained[pod.key] = _explanation(pod, judgement, simulation)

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


def _explanation(pod: Pod, judgement: Judgement, simulation: Simulation) -> Explanation:
    found = verdicts_of(
        judgement.decision, simulation.all_nodes(), simulation.context.index, simulation.advice
    )
    verdicts = [replace(each, reason=plainly(each.reason)) for each in found]
    own = {use.key for use in pod.claims}
    reports = simulation.service.volumes.reports
    pinned = [
        {"message": c.message, "fix": c.fix} for c in reports.pinned_claims() if c.claim.key in own
    ]
    can_run = judgement.passes and not pinned
    if cause := data_node_cause(pod, judgement, simulation):
        with_data = set(common_nodes(ties_of(pod, simulation.service.volumes)))
        verdicts.sort(key=lambda each: with_data.isdisjoint(node.name for node in each.nodes))
    return Explanation(pod.key, pod.node, can_run, cause, verdicts, pinned, list(judgement.notes))
