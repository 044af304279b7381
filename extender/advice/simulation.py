"""A copy of the cluster, where pods are judged by kube-scheduler's filters and ours, and placed."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http import HTTPStatus

import numpy as np
from msgspec.structs import replace

from extender.advice.filters import claims, neighbours, nodes
from extender.advice.filters.census import Census
from extender.advice.filters.specs import PodSpec
from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Values, best_of, some
from extender.engine.plugins import Assessment, Condition
from extender.engine.spelling import suggestion
from extender.kube.client import ApiError
from extender.kube.fields import Fields
from extender.pods.findings import list_if_any
from extender.pods.plugin import Blocked
from extender.pods.pod import Pod
from extender.pods.volumes.rehearsal import Rehearsal
from extender.pods.wishes import judge_preferred

FILTER_RULES = [
    *(nodes.GATE, nodes.CORDON, nodes.TAINT, nodes.SELECTOR, nodes.PORTS),
    *(nodes.CPU, nodes.MEMORY, nodes.RESOURCES, claims.NO_CLASS, claims.BINDING),
    *(neighbours.SPREAD, neighbours.AFFINITY),
]
UNCHECKED = (
    "Not checked: preemption, other pods that are waiting, quotas, LimitRange defaults, admission "
    "webhooks, RuntimeClasses, devices, attach limits, and the room of drivers we do not serve."
)


@dataclass(frozen=True, slots=True)
class Judgement:
    decision: Decision
    """Over all nodes, with kube-scheduler's filters first."""
    ours: Decision
    """Over those that it would offer."""
    notes: list[str]

    @property
    def passes(self) -> bool:
        return some(self.decision.passed)


class Simulation:
    def __init__(self, inspection: Inspection) -> None:
        self.inspection = inspection
        self.service = service = inspection.service
        self.context = service.context
        self.census = Census(self.context)
        self.claims = claims.ClaimFilters(self.census, service.volumes)
        self.volumes = Rehearsal(service.volumes.storage, service.volumes.planner)
        self.notes = [UNSEEN_HOLDS, UNCHECKED]
        rules = [*service.pipeline.rules.values(), *FILTER_RULES]
        self.advice = {rule.name: (rule.waits_for, rule.remedy) for rule in rules}
        self.context.claims.tap = self._tap_claim

    async def fill(self) -> None:
        await self.inspection.fill()
        try:
            namespaces = await list_if_any(self.inspection.client, "/api/v1/namespaces", "items")
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            namespaces = []
            self.notes.append("Not checked: namespaces' labels, which we may not list.")
        for metadata in (each.child("metadata") for each in namespaces):
            self.census.namespace_labels[metadata.text("name")] = metadata.text_map("labels")
        for store in (self.context.pods, self.context.nodes):
            if unreadable := len(store.unreadable):
                what = f"{unreadable} unreadable {store.resource.plural}"
                self.notes.append(f"Not counted: {what}, which doctor lists.")

    def all_nodes(self) -> Candidates:
        return Candidates(
            self.context.index, sorted(name for name, _ in self.context.nodes.items())
        )

    @contextlib.contextmanager
    def lifted(self, pod: Pod) -> Iterator[Pod]:
        """The pod as it would come to be scheduled, and not in its own way."""
        yield self.lift(pod)
        self.context.pods.pretend(pod.key, pod)

    def lift(self, pod: Pod) -> Pod:
        selector = self.census.specs[pod.key].wishes.text_map("nodeSelector")
        waiting = replace(pod, node="", nominated_node="", waiting=True, node_selector=selector)
        self.context.pods.pretend(pod.key, waiting)
        return waiting

    async def judge(self, pod: Pod, extra: Iterable[Condition] = ()) -> Judgement:
        """Of a pod that is on no node."""
        spec, index = self.census.specs[pod.key], self.context.index
        everywhere = self.census.where("exists", lambda _name, _node: True)
        filters = Assessment()
        try:
            filters.conditions = [
                *nodes.admission(spec, self.census),
                *nodes.room(spec, self.census),
                *self.claims.conditions(pod),
                *neighbours.spread(spec, self.census),
                *neighbours.affinity(spec, self.census),
                *extra,
            ]
        except Blocked as blocked:
            blocked.apply_to(filters, index)
        offered = Decision(everywhere, [filters]).passed
        names = [index.names[at] for at in np.flatnonzero(offered).tolist()]
        decider = self.service.pipeline.decider
        ours = (await decider.answered(pod, Candidates(index, names))).assessments
        for each in ours:
            each.conditions = [condition for condition in each.conditions if not condition.queues]
        notes = [note for each in ours for note in each.notes()]
        return Judgement(
            Decision(everywhere, [filters, *ours], as_prepared=True),
            Decision(offered, ours, as_prepared=True),
            notes + list(self._notes_on(pod, spec)),
        )

    def place(self, pod: Pod, judgement: Judgement) -> str:
        """On the node that kube-scheduler's heavier scores and ours would likely pick."""
        best = best_of(judgement.decision.passed, [self._scores(pod, judgement)])
        node = self.context.index.names[best]
        for use in pod.claims:
            claim = self.context.claims.get(use.key)
            if claim and (volume := self.claims.static_match(claim, node)):
                self.volumes.bind(claim, volume)
        self.volumes.land(pod, node, judgement.ours)
        self.context.pods.pretend(pod.key, replace(pod, node=node, waiting=False))
        return node

    def _scores(self, pod: Pod, judgement: Judgement) -> Values:
        """With kube-scheduler's default weights, in hundredths of its points."""
        census, passed = self.census, judgement.decision.passed
        spec = census.specs[pod.key]
        scores = judgement.ours.viable_scores() * 1000
        for name in ("cpu", "memory"):
            whole = census.allocatable[name].values
            left = whole - census.requested[name].values - spec.requests.get(name, 0)
            scores += (np.maximum(left, 0) / np.maximum(whole, 1) * 5000).astype(np.int64)
        text = nodes.affinity_text(spec)
        preferred = np.maximum(census.of_nodes(("preferred", text), judge_preferred(text)[0]), 0)
        siblings = census.siblings(spec.owner)
        for merit in (preferred, siblings[passed].max() - siblings):
            scores += np.maximum(merit, 0) * 20_000 // max(merit[passed].max(), 1)
        return scores

    def _notes_on(self, pod: Pod, spec: PodSpec) -> Iterator[str]:
        names = self.context.options.scheduler_names
        scheduler = pod.scheduler or "default-scheduler"
        if scheduler not in names:
            ours = " or ".join(sorted(names)) + suggestion(scheduler, names, 0.8)
            yield f"it asks for {scheduler}, and our rules apply only under {ours}"
        if spec.has_devices:
            yield "its resourceClaims were not checked"

    def _tap_claim(self, key: str, claim: Fields) -> None:
        if "ReadWriteOncePod" in claim.child("spec").texts("accessModes"):
            self.claims.exclusive.add(key)
