"""filter, prioritize and preempt: one decision, answered three ways."""

import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
import structlog
from msgspec import Struct, field
from prometheus_client import Counter

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Values, some
from extender.engine.plugins import Refusal, Verb
from extender.kube.events import Notice
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.decider import RULES, Decider
from extender.pods.plugin import PodPlugin
from extender.pods.pod import Pod
from extender.pods.rules import by_name
from extender.pods.sampling.ahead import Ahead
from extender.pods.sampling.nominations import Nominations
from extender.pods.sampling.offers import Offers
from extender.pods.sampling.search import MISSED, Searches
from extender.pods.sampling.targets import Targets
from extender.pods.waker import Waker

log = structlog.get_logger()

CYCLE_LIMIT = 1.0
"""A call that follows filter by longer than this is taken to belong to another cycle."""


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

    def scores(self) -> Values:
        offered = self.candidates.positions
        return self.decision.scores(offered[self.decision.passed[offered]])


class Pipeline:
    """Whatever goes wrong with a pod refuses that pod."""

    def __init__(self, context: Context, plugins: Sequence[PodPlugin]) -> None:
        self._context = context
        self._plugins = plugins
        self.rules = by_name([*(rule for plugin in plugins for rule in plugin.rules), *RULES])
        self._faulting = {name for name, rule in self.rules.items() if rule.pod_at_fault}
        self.decider = Decider(context, plugins)
        decide, targets = self.decider.decide, Targets(context)
        self._offers = Offers(context)
        self.nominations = Nominations(context, targets)
        self._searches = Searches(context, decide, targets, self.nominations)
        self.ahead = Ahead(context, decide, self._offers, targets, self.nominations)
        self.waker = Waker(context, decide, self._searches, self.nominations)
        self._turns = itertools.count()
        self._cycle: _Cycle | None = None
        context.pods.subscribe(self._on_pod)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, registry=context.metrics)

        self._refusals = counter(
            "extender_refusals",
            "Filter answers in which a rule kept the pod off some node.",
            "rule",
        )
        self._parkings = counter(
            "extender_parkings", "Answers that parked a pod, by the rule that it waits on.", "rule"
        )
        self._narrowed = counter(
            "extender_soft_wishes_narrowed",
            "Filter answers in which holds kept a node from a pod with soft constraints.",
        )
        for name in self.rules:  # At 0 from the start, so that a rate shows the first refusal.
            self._refusals.labels(name)

    async def filter(self, pod: Pod, names: Sequence[str]) -> Filtered:
        self.ahead.overtaken(pod)
        candidates = Candidates(self._context.index, names)
        try:
            return self._filtered(
                pod, candidates, await self.decider.settled(pod, candidates, Verb.FILTER)
            )
        except Exception as error:
            decision = self.decider.failed(pod, candidates.mask(), error)
        with self._context.faults.guard(PODS, pod.key, pod.uid):
            self.waker.refused(pod, decision)
        return Filtered.of(decision, candidates)

    async def prioritize(self, pod: Pod, names: Sequence[str]) -> Values:
        cycle = self._end_cycle(pod)
        with self._context.faults.guard(PODS, pod.key, pod.uid):
            if cycle and (cycle.pod, cycle.passed) == (pod, names):
                return cycle.scores()
            candidates = Candidates(self._context.index, names)
            return (await self.decider.answered(pod, candidates)).scores(candidates.positions)
        return np.zeros(len(names), np.int64)

    async def preempt(self, pod: Pod, names: Sequence[str]) -> Sequence[str]:
        """The nodes worth evicting on. Victims free nothing that we count, so they play no part."""
        filtered = self._end_cycle(pod) is not None
        with self._context.faults.guard(PODS, pod.key, pod.uid):
            if self.waker.awaits_its_turn(pod, filtered=filtered):
                self._searches.spare(pod, names)
                return []
            candidates = Candidates(self._context.index, names)
            decision = await self.decider.settled(pod, candidates, Verb.PREEMPT)
            decision.hold(Verb.PREEMPT)
            if some(decision.passed):
                self.nominations.disown(pod)  # It may pick the very same node.
                self.waker.preempting(pod)
            elif names:
                self.waker.cannot_preempt(pod, decision, filtered=filtered)
                self._explain_preemption(pod, decision)
            return candidates.among(decision.passed)
        return []

    def _filtered(self, pod: Pod, candidates: Candidates, decision: Decision) -> Filtered:
        """No await from the decision to its record, so no change can fall between them."""
        if decision.one_node_only:
            decision.shortlist(1, next(self._turns))
        elif self._context.options.shortlist and not pod.has_soft_constraints:
            decision.shortlist(self._context.options.shortlist, next(self._turns))
        beyond = self._beyond_the_sample(pod, candidates, decision)
        if beyond and (some(beyond.passed) or (beyond.can_advance and not decision.preparing)):
            result = Filtered.parking(MISSED, candidates)  # What is held or prepared for it stays.
        else:
            decision.hold(Verb.FILTER)
            held = beyond and not decision.not_yet and beyond.undecided
            result = (
                Filtered.parking(held, candidates) if held else Filtered.of(decision, candidates)
            )
        for rule, reason in result.rules.items():
            self._refusals.labels(rule).inc()
            if rule in self._faulting:
                self._context.faults.unreadable(PODS, pod.key, pod.uid, reason.partition(": ")[2])
        for plugin in self._plugins:
            plugin.filtered(pod, result.passed)
        if result.refused and not result.passed:
            if beyond:
                self.waker.refused_a_sample(pod, decision, beyond, result.parked)
            else:
                self.waker.refused(pod, decision)
            if result.parked:
                self._parkings.labels(result.parked_by).inc()
        else:
            self.waker.forget(pod)
            if pod.has_soft_constraints and some(decision.contended):
                self._narrowed.inc()
        expires = self._context.clock() + CYCLE_LIMIT
        self._cycle = _Cycle(pod, candidates, decision, result.passed, expires)
        log.debug("filtered", pod=pod.key, passed=len(result.passed), parked=result.parked)
        return result

    def _beyond_the_sample(
        self, pod: Pod, candidates: Candidates, decision: Decision
    ) -> Decision | None:
        """If we refuse all of what may be a sample: the decision on the other nodes too."""
        names = candidates.names
        self._offers.note(pod.scheduler, len(names))
        refused = not some(decision.passed)
        if pod.nominated_node and self.nominations.is_ours(pod):
            # If its own filters pass the node, kube-scheduler first offers us that one alone.
            if not decision.offered[self._context.index.find(pod.nominated_node)]:
                self._searches.rejected(pod)
            self._searches.concluded(pod, passed=not refused)
        elif not refused:
            self.nominations.outrun(pod)
        if not refused:
            self._searches.forget(pod.uid)
        elif self._offers.may_be_sample(pod.scheduler, len(names)):
            return self._searches.look(pod, decision.offered)
        return None

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        """Prepares while the victims leave, since a refusal would cost the pod its nomination."""
        context, node = self._context, new.nominated_node if new and new.waiting else ""
        if not new or not node or not new.claims or (old and old.nominated_node == node):
            return
        if self.nominations.is_ours(new):
            return
        if context.acting and new.scheduler in context.options.scheduler_names:
            decision = self.decider.decide(new, Candidates(context.index, [node]).mask())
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
        notice = Notice(PODS, pod.key, pod.uid, reason, f"{message}: {'; '.join(causes)}")
        self._context.events.warn(notice)
