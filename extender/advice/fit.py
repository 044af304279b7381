"""Places a file's pods one after another, each taking room from the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from extender.advice.causes import Cause, causes_of
from extender.advice.manifests.workloads import Planned
from extender.advice.simulation import Simulation
from extender.engine.plugins import NodeFilter
from extender.errors import CommandError
from extender.pods.cluster.node_filters import SELECTOR
from extender.pods.cluster.pod import Pod
from extender.pods.simulation.placement import Judgement


@dataclass(frozen=True, slots=True)
class Fit:
    pod: str
    node: str | None
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


async def judge_planned(planned: Planned, simulation: Simulation) -> Judgement:
    only = []
    if planned.node:
        why = SELECTOR.refusal(f"the pod is for node {planned.node}")
        only.append(NodeFilter(simulation.context.index.only([planned.node]), why))
    try:
        return await simulation.judge(planned.pod, only)
    except ValueError as error:  # The API server would have refused it.
        raise CommandError(f"pod {planned.pod.key}: {error}") from error


async def fit(
    pods: Sequence[Planned],
    simulation: Simulation,
    on_judged: Callable[[Pod, Judgement], None] = lambda _pod, _judgement: None,
) -> list[Fit]:
    """Those that fail are tried again while others succeed, since they may follow a later one."""
    fits: dict[str, Fit] = {}
    left, progress = list(pods), simulation.inspection.progress
    while left:
        failed = []
        for planned in left:
            progress.text = f"placing pod {len(fits)} of {len(pods)}"
            pod, judgement = planned.pod, await judge_planned(planned, simulation)
            on_judged(pod, judgement)
            if judgement.passes:
                fits[pod.key] = Fit(
                    pod.key, simulation.place(pod, judgement), notes=judgement.notes
                )
            else:
                fits[pod.key] = Fit(
                    pod.key, None, causes_of(judgement, simulation), judgement.notes
                )
                failed.append(planned)
        left = failed if len(failed) < len(left) else []
    return [fits[each.pod.key] for each in pods]
