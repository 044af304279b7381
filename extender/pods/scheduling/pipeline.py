"""filter, prioritize and preempt: one decision, answered three ways."""

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import structlog
from msgspec import Struct, field

from extender.engine.decision import AS_PREPARED, Decision
from extender.engine.nodes import Candidates, Values, some
from extender.engine.plugins import Refusal, Verb
from extender.engine.rules import Blocked, by_name
from extender.kube.client import USER_AGENT
from extender.kube.resources import PODS
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.deferred import BUSY, LIMIT
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import UNREADABLE, UNSEEN, PodPlugin
from extender.pods.scheduling.best_nodes import BestNodes
from extender.pods.scheduling.decider import FAULT, Decider
from extender.pods.scheduling.early_nominator import EarlyNominator
from extender.pods.scheduling.nominator import Nominator
from extender.pods.scheduling.pending import PendingPod, PendingPods
from extender.pods.scheduling.sample_sizes import SampleSizes
from extender.pods.scheduling.search import (
    BEHIND_SIBLINGS,
    MISSED,
    SAMPLE,
    Search,
    SiblingsUnsettled,
)
from extender.pods.scheduling.waker import Waker
from extender.pods.volumes.storage import Storage

log = structlog.get_logger()

CYCLE_LIMIT = 1.0
"""A call that follows filter by longer than this is taken to belong to another cycle."""
RULES = [UNSEEN, UNREADABLE, LIMIT, BUSY, SAMPLE, FAULT]
"""Those that belong to no plugin."""


class Filtered(Struct, frozen=True):
    passed: Sequence[str] = ()
    refused: dict[str, str] = field(default_factory=dict)
    """No eviction cures any of these."""
    parked: str = ""
    """If no node passes but one may soon, the reason."""
    rules: dict[str, str] = field(default_factory=dict)
    """A reason by each rule that had a part."""
    parked_by: str = ""

    @classmethod
    def parking(cls, refusal: Refusal, candidates: Candidates) -> Self:
        # One reason for all nodes, since kube-scheduler rewrites the pod whenever a count changes.
        rule, reason = refusal.rule, refusal.reason
        return cls((), dict.fromkeys(candidates.names, reason), reason, {rule: reason}, rule)

    @classmethod
    def of(cls, decision: Decision, candidates: Candidates) -> Self:
        if undecided := decision.undecided:
            return cls.parking(undecided, candidates)
        refused: dict[str, str] = {}
        rules = {}
        for failed, nodes in decision.failures():
            refused.update(dict.fromkeys(candidates.among(nodes), failed.refusal.reason))
            rules[failed.refusal.rule] = failed.refusal.reason
        parked, rule = (why.reason, why.rule) if (why := decision.not_yet) else ("", "")
        return cls(candidates.among(decision.passed), refused, parked, rules, rule)


class _Cycle(Struct):
    """The last filter call. As in kube-scheduler, a pod's scores come from the same snapshot."""

    pod: Pod
    candidates: Candidates
    decision: Decision
    passed: Sequence[str]
    expires: float


class Pipeline:
    """Whatever goes wrong with a pod refuses that pod."""

    def __init__(self, context: Context, plugins: Sequence[PodPlugin], storage: Storage) -> None:
        self._context = context
        self._plugins = plugins
        self.rules = by_name([*(rule for plugin in plugins for rule in plugin.rules), *RULES])
        self._faulting = {name for name, rule in self.rules.items() if rule.pod_at_fault}
        self.pending = pending = PendingPods(context)
        self.decider = decider = Decider(context, plugins)
        self.nominator = nominator = Nominator(context, pending)
        self._sizes, best_nodes = SampleSizes(context), BestNodes(context, storage)
        self._search = Search(context, decider, best_nodes, nominator)
        self.early_nominator = EarlyNominator(
            context, decider, self._sizes, best_nodes, pending, nominator
        )
        self.waker = Waker(context, pending, decider, self._search, nominator)
        self._turns = itertools.count()
        self._cycle: _Cycle | None = None
        context.pods.subscribe(self._on_pod)
        self._refusals = context.counter(
            "extender_refusals",
            "Filter answers in which a rule kept the pod off some node.",
            rule=self.rules,
        )
        self._parkings = context.counter(
            "extender_parkings", "Answers that parked a pod, by the rule that it waits on.", rule=()
        )
        self._narrowed = context.counter(
            "extender_soft_wishes_narrowed",
            "Filter answers in which holds kept a node from a pod with soft constraints.",
        )

    def start(self) -> None:
        self.nominator.start()
        self.waker.start()
        self.early_nominator.start()

    async def filter(self, pod: Pod, names: Sequence[str]) -> Filtered:
        record, candidates = self.pending.of(pod), Candidates(self._context.index, names)
        partial_offer = self._is_partial_offer(record, pod, names)

        def decide() -> Decision:
            offered = candidates.mask()
            if partial_offer:
                decision = self._search.decide(record, pod, offered)
            else:
                decision = self.decider.decide(pod, offered)
            doubts = [doubt for each in self._plugins if (doubt := each.assess_offer(pod, offered))]
            return Decision(decision.offered, [*decision.results, *doubts]) if doubts else decision

        try:
            decision = await self.decider.settled(record, pod, decide, Verb.FILTER)
            return self._answer(record, pod, candidates, decision, partial_offer=partial_offer)
        except Exception as error:
            decision = self.decider.failed(pod, candidates.mask(), error)
        with self._context.guard(pod):
            self.waker.refused(record, decision, "")
        return Filtered.of(decision, candidates)

    async def prioritize(self, pod: Pod, names: Sequence[str]) -> Values:
        cycle = self._end_cycle(pod)
        with self._context.guard(pod):
            if cycle and (cycle.pod, cycle.passed) == (pod, names):
                offered = cycle.candidates.positions
                return cycle.decision.scores(offered[cycle.decision.passed[offered]])
            candidates = Candidates(self._context.index, names)
            return (await self.decider.answered(pod, candidates)).scores(candidates.positions)
        return np.zeros(len(names), np.int64)

    async def preempt(self, pod: Pod, names: Sequence[str]) -> Sequence[str]:
        """The nodes worth evicting on. Victims free nothing that we count, so they play no part."""
        filtered, record = self._end_cycle(pod) is not None, self.pending.of(pod)
        with self._context.guard(pod):
            if self.waker.defers_preemption(record, filtered=filtered):
                return []
            candidates = Candidates(self._context.index, names)

            def decide() -> Decision:  # Its claims are written once it has its nomination.
                decision = self.decider.decide(pod, candidates.mask())
                return Decision(decision.offered, decision.results, AS_PREPARED)

            decision = await self.decider.settled(record, pod, decide, Verb.PREEMPT)
            decision.hold(Verb.PREEMPT)
            if some(decision.passed):
                self.nominator.yield_to_preemption(record)
                self.waker.preempting(record)
            elif names:
                self.waker.cannot_preempt(record, decision, filtered=filtered)
                self._explain_preemption(pod, decision)
            return candidates.among(decision.passed)
        return []

    def _is_partial_offer(self, record: PendingPod, pod: Pod, names: Sequence[str]) -> bool:
        """Whether it is a sample, or only the node that we nominated."""
        nominated, nomination = pod.nominated_node, record.nomination
        if list(names) == [nominated] and nominated in nomination.recent:
            return nominated == nomination.node or not nomination.preempted
        if nominated and nominated == nomination.node and nominated not in names:
            self.nominator.reject(record)  # Had its filters passed it, that would be the offer.
        return self._sizes.note_offer(pod.scheduler, len(names))

    def _answer(
        self,
        record: PendingPod,
        pod: Pod,
        candidates: Candidates,
        decision: Decision,
        *,
        partial_offer: bool,
    ) -> Filtered:
        """No await from the decision to its record, so no change can fall between them."""
        offered, better = candidates.mask(), ""
        if partial_offer:
            try:
                better = self._search.better_node(record, pod, decision, offered)
            except Blocked as blocked:
                decision = self.decider.parked(decision, blocked.refusal, ())
            except SiblingsUnsettled as unsettled:
                decision = self.decider.parked(decision, BEHIND_SIBLINGS, unsettled.topics)
        wide = decision
        if partial_offer and not (better or decision.not_yet):
            decision = Decision(offered, decision.results)
        if better:
            result = Filtered.parking(MISSED, candidates)  # What is prepared for it stays.
        else:
            self._shortlist(pod, decision)
            decision.hold(Verb.FILTER)
            result = Filtered.of(decision, candidates)
        for plugin in self._plugins:
            plugin.filtered(pod, result.passed, parked=bool(result.parked))
        self._assume(record, decision, result, better)
        if result.refused and not result.passed:
            self.waker.refused(record, wide, result.parked, offered if partial_offer else None)
        else:
            self.waker.passed(record)
        self._count(pod, decision, result)
        expires = self._context.clock() + CYCLE_LIMIT
        self._cycle = _Cycle(pod, candidates, decision, result.passed, expires)
        return result

    def _shortlist(self, pod: Pod, decision: Decision) -> None:
        if decision.one_node_only:
            decision.shortlist(1, next(self._turns))
        elif self._context.options.shortlist and not pod.has_soft_constraints:
            decision.shortlist(self._context.options.shortlist, next(self._turns))

    def _assume(
        self, record: PendingPod, decision: Decision, result: Filtered, better: str
    ) -> None:
        """Record where the pod is going now."""
        pod, assumed = record.pod, self._context.assumed
        if better and self.nominator.may_nominate(record):
            self.nominator.intend(record, better)
            return
        if list(result.passed) != [record.nomination.node]:
            self.nominator.withdraw(record)
        entry = assumed.get(pod.uid)
        kept = result.parked and entry and entry.is_kept
        if result.passed:
            assumed.assume(pod, Basis.PASSED, decision.passed)
        elif not (kept or decision.preparing):
            assumed.forget(pod)

    def _count(self, pod: Pod, decision: Decision, result: Filtered) -> None:
        for rule, reason in result.rules.items():
            self._refusals.labels(rule).inc()
            if rule in self._faulting:
                self._context.faults.unreadable(PODS, pod.key, pod.uid, reason.partition(": ")[2])
        if result.parked and not result.passed:
            self._parkings.labels(result.parked_by).inc()
        elif result.passed and pod.has_soft_constraints and some(decision.contended):
            self._narrowed.inc()
        log.debug("filtered", pod=pod.key, passed=len(result.passed), parked=result.parked)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        """kube-scheduler nominates a node for a preemption, and from 1.35 for a binding too."""
        context, node = self._context, new.nominated_node if new and new.waiting else ""
        if not new or not node or not new.claims or (old and old.nominated_node == node):
            return
        if new.nominated_by == USER_AGENT or not context.is_ours(new):
            return
        entry, only = context.assumed.get(new.uid), Candidates(context.index, [node]).mask()
        if entry and entry.basis is Basis.PASSED and entry.nodes is not None:
            if new.nominated_by and some(context.index.resized(entry.nodes) & only):
                context.assumed.assume(new, Basis.PASSED, only)
        elif context.acting and not (entry and entry.on_its_way):
            # Prepare while the victims leave, since a refusal would cost the pod its nomination.
            decision = self.decider.decide(new, only)
            if decision.preparing:
                decision.prepare(Verb.PREEMPT)

    def _end_cycle(self, pod: Pod) -> _Cycle | None:
        """The filter call that this call follows, if there was one."""
        cycle, self._cycle = self._cycle, None
        current = cycle and cycle.pod.uid == pod.uid and self._context.clock() < cycle.expires
        return cycle if current else None

    def _explain_preemption(self, pod: Pod, decision: Decision) -> None:
        """The pod's condition gives only kube-scheduler's own reasons for these nodes."""
        if not_yet := decision.not_yet:
            self._parkings.labels(not_yet.rule).inc()
            reason, message = "PreemptionDeferred", "Nobody is evicted until this settles"
        else:
            reason, message = "PreemptionRefused", "Evicting pods would not help"
        causes = (f"{nodes.sum()} {each.refusal.reason}" for each, nodes in decision.failures())
        self._context.warn(pod, reason, f"{message}: {'; '.join(causes)}")
