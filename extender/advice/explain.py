"""Where a pod can run, and what it waits for."""

from dataclasses import dataclass, field, replace

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, some
from extender.engine.spelling import suggestion
from extender.engine.verdicts import Verdict, verdicts_of
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.pods.pod import Pod
from extender.pods.service import PodService


@dataclass(frozen=True, slots=True)
class Explanation:
    pod: str
    node: str
    can_run: bool
    verdicts: list[Verdict]
    pinned_claims: list[dict[str, str]] = field(default_factory=list)


async def explain(service: PodService, pod: Pod) -> Explanation:
    context = service.context
    candidates = Candidates(context.index, sorted(name for name, _ in context.nodes.items()))
    assessments = (await service.pipeline.decider.answered(pod, candidates)).assessments
    rules = service.pipeline.rules
    passing = {name for name, rule in rules.items() if rule.self_solving}
    advice = {name: (rule.waits_for, rule.remedy) for name, rule in rules.items()}
    for assessment in assessments:
        assessment.conditions = [c for c in assessment.conditions if c.refusal.rule not in passing]
    decision = Decision(candidates.mask(), assessments)

    verdicts = [
        replace(each, reason=_without_preamble(each.reason))
        for each in verdicts_of(decision, candidates, context.index, advice)
    ]
    own = {use.key for use in pod.claims}
    pinned = [each for each in service.volumes.reports.pinned_claims() if each.claim.key in own]
    found = [{"message": each.message, "fix": each.fix} for each in pinned]
    return Explanation(pod.key, pod.node, some(decision.passed) and not pinned, verdicts, found)


def _without_preamble(reason: str) -> str:
    return reason.removeprefix("node(s) refused").lstrip(": ").removeprefix("by ")


def existing_pod(service: PodService, namespace: str, name: str) -> Pod:
    pods = service.context.pods
    if pod := pods.get(f"{namespace}/{name}"):
        return pod
    names = (name_of(pod.key) for pod in pods if pod.namespace == namespace)
    hint = suggestion(name, names, most=None)
    raise CommandError(f"there is no pod {name} in namespace {namespace}{hint}")
