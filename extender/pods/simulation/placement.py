"""Judges pods by kube-scheduler's filters and our rules, and places them as both would."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random

import numpy as np
from msgspec import structs

from extender.engine.decision import IN_ITS_TURN, Decision
from extender.engine.nodes import Candidates, best_of, some
from extender.engine.plugins import NodeFilter, PluginResult, passing
from extender.engine.rules import Blocked
from extender.engine.spelling import suggestion
from extender.pods.cluster import node_filters, pod_filters
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.model import Snapshot
from extender.pods.cluster.pod import Pod
from extender.pods.scheduling.service import PodService
from extender.pods.simulation.claim_filters import BINDING, NO_CLASS, ClaimFilters
from extender.pods.simulation.journal import Journal
from extender.pods.simulation.volumes import VolumeSimulation

FILTER_RULES = [
    *(node_filters.GATE, node_filters.CORDON, node_filters.TAINT, node_filters.SELECTOR),
    *(node_filters.PORTS, node_filters.CPU, node_filters.MEMORY, node_filters.RESOURCES),
    *(NO_CLASS, BINDING, pod_filters.SPREAD, pod_filters.AFFINITY),
]
POINTS_PER_EXTENDER_SCORE = 10
"""What kube-scheduler makes of one step of our score, with the shipped weight of 1."""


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


class PodSimulation:
    """Takes over a service that nothing is watching, before its stores are filled.

    The service's `context.model` becomes a snapshot. Our own rules read pods, claims and volumes
    from the stores, so each change is pretended there too, which the live model ignores.
    """

    def __init__(self, service: PodService) -> None:
        self.service = service
        self.context = service.context
        self.use_model(self.context.model.snapshot())
        self.claims = ClaimFilters(service.volumes)
        self.volumes = VolumeSimulation(service.volumes)
        self._journal = Journal([self.context.pods, *self.volumes.stores])

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """What is done to pods and volumes inside the block is undone at its end."""
        before = self.model
        self.use_model(before.snapshot())
        try:
            with self._journal.undone_afterwards():
                yield
        finally:
            self.use_model(before)

    def use_model(self, snapshot: Snapshot) -> None:
        """For kube-scheduler's filters, and for our own choices of nodes."""
        self.model = snapshot
        self.context.model = self.context.in_flight = snapshot

    def assume(self, pod: Pod) -> None:
        """Assume that this waiting pod exists, in place of any other of its name."""
        self.model.unassign(pod)
        self.context.pods.pretend(pod.key, pod)

    def delete(self, pod: Pod) -> None:
        self.model.unassign(pod)
        self.context.pods.pretend(pod.key, None)

    def unassign(self, pod: Pod) -> Pod:
        """Take the pod off its node. Returns it as it would come to be scheduled again."""
        waiting = structs.replace(pod, node="", nominated_node="", waiting=True)
        self.assume(waiting)
        return waiting

    def assign(self, pod: Pod, node: str, judgement: Judgement) -> None:
        """Bind the pod to a node that passed, and give its claims their volumes."""
        for claim in self.claims.smallest_first(pod):
            if volume := self.claims.static_match(claim, node):
                self.volumes.bind(claim, volume)
        self.volumes.assign(pod, node, judgement.ours)
        self.model.assign(pod, node)
        self.context.pods.pretend(pod.key, structs.replace(pod, node=node, waiting=False))

    def cordon(self, name: str) -> None:
        self.model.cordon(name)
        if node := self.context.nodes.get(name):
            self.context.nodes.pretend(name, replace(node, cordoned=True))

    async def judge(self, pod: Pod, extra: Iterable[NodeFilter] = ()) -> Judgement:
        """Judge a waiting pod on every node. `extra` filters follow kube-scheduler's."""
        index, everywhere = self.context.index, self.model.nodes.exists.values.copy()
        upstream = PluginResult()
        try:
            filters = self.model.filters(pod, NoWorkLimit(), self.claims.filters(pod))
            upstream.filters = [*filters, *extra]
        except Blocked as blocked:
            blocked.apply_to(upstream, index)
        offered = passing(everywhere, upstream.filters)
        names = [index.names[at] for at in np.flatnonzero(offered).tolist()]
        decider = self.service.pipeline.decider
        ours = (await decider.answered(pod, Candidates(index, names))).results
        notes = [note for each in ours for note in each.notes()]
        return Judgement(
            Decision(everywhere, [upstream, *ours], IN_ITS_TURN),
            Decision(offered, ours, IN_ITS_TURN),
            notes + list(self._notes_on(pod)),
        )

    async def judge_alone(self, pod: Pod) -> Judgement:
        """Judge a waiting pod as if it had no nomination, and leave it as it was."""
        afresh = structs.replace(pod, nominated_node="")
        self.context.pods.pretend(pod.key, afresh)
        try:
            return await self.judge(afresh)
        finally:
            self.context.pods.pretend(pod.key, pod)

    def place(self, pod: Pod, judgement: Judgement, random: Random | None = None) -> str:
        """Assign the pod to the node with the highest sum of kube-scheduler's scores and ours."""
        passed = judgement.decision.passed
        ours = judgement.ours.viable_scores() * POINTS_PER_EXTENDER_SCORE
        scores = self.model.scores(pod, passed, NoWorkLimit()) + ours
        if random:
            at = random.choice(np.flatnonzero(passed & (scores == scores[passed].max())).tolist())
        else:  # kube-scheduler breaks a tie at random, which evens the load out.
            at = best_of(passed, [scores, self.model.free("pods")])
        node: str = self.context.index.names[at]
        self.assign(pod, node, judgement)
        return node

    def _notes_on(self, pod: Pod) -> Iterator[str]:
        names = self.context.options.scheduler_names
        scheduler = pod.scheduler or "default-scheduler"
        if scheduler not in names:
            yield (
                f"its schedulerName is {scheduler}, and the extender's rules apply only under "
                f"{' or '.join(sorted(names))}{suggestion(scheduler, names, 0.8)}"
            )
        if pod.spec.has_devices:
            yield "its resourceClaims were not checked"
