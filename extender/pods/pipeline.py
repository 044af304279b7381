"""filter, prioritize and preempt: one decision, answered three ways."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import structlog
from cachetools import TTLCache
from prometheus_client import Counter

from extender.engine.decision import Decision
from extender.engine.ledger import Until
from extender.engine.nodes import Mask, Offer, Values, some
from extender.engine.signals import Topic
from extender.kube.client import ApiError
from extender.kube.events import Notice
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.plugin import PodPlugin
from extender.pods.pod import Pod
from extender.pods.waker import Waker

log = structlog.get_logger()

# kube-scheduler filters one pod at a time, so every pod behind this one waits as long.
PATIENCE = 1.0
# preempt has no Error to ask for a retry, and a wake-up is ignored if filter was never called.
PREEMPT_PATIENCE = 3.0
OVERDUE_REMEMBERED = 100_000
CYCLE_LIMIT = 1.0
"""A prioritize call that follows filter by longer than this is decided afresh."""


@dataclass(frozen=True, slots=True)
class Filtered:
    passed: Sequence[str] = ()
    refused: dict[str, str] = field(default_factory=dict)
    """No eviction cures any of these."""
    error: str = ""
    """There is no answer yet; kube-scheduler asks again after its backoff."""
    rules: frozenset[str] = frozenset()

    @classmethod
    def of(cls, decision: Decision, offer: Offer) -> Self:
        if undecided := decision.undecided:
            return cls(error=undecided.reason, rules=frozenset([undecided.rule]))
        refused: dict[str, str] = {}
        rules = set()
        for failed, nodes in decision.failures():
            refused.update(dict.fromkeys(offer.among(nodes), failed.refusal.reason))
            rules.add(failed.refusal.rule)
        return cls(offer.among(decision.passed), refused, rules=frozenset(rules))


@dataclass(frozen=True, slots=True)
class _Cycle:
    """The last filter call. As in kube-scheduler, a pod's scores come from the same snapshot."""

    pod: Pod
    offer: Offer
    decision: Decision
    passed: Sequence[str]
    expires: float


class Pipeline:
    def __init__(self, context: Context, plugins: Sequence[PodPlugin]) -> None:
        self._context = context
        self._plugins = plugins
        self.waker = Waker(context, self.decide)
        self._overdue: TTLCache[Topic, None] = TTLCache(
            OVERDUE_REMEMBERED, context.options.hold_timeout, context.clock
        )
        self._turns = itertools.count()
        self._cycle: _Cycle | None = None
        self._refusals = Counter(
            "extender_refusals",
            "Filter answers in which a rule kept the pod off some node.",
            ["rule"],
            registry=context.metrics,
        )
        self._narrowed = Counter(
            "extender_soft_wishes_narrowed",
            "Filter answers in which holds kept a node from a pod with soft placement wishes.",
            registry=context.metrics,
        )

    def decide(self, pod: Pod, offered: Mask) -> Decision:
        """Reads memory and changes nothing."""
        return Decision(offered, [plugin.assess(pod, offered) for plugin in self._plugins])

    async def filter(self, pod: Pod, names: Sequence[str]) -> Filtered:
        offer = Offer(self._context.index, names)
        try:
            decision = await self._settled_decision(pod, offer, Until.CHOSEN)
        except ApiError as error:
            return Filtered(error=f"cannot read the objects of pod {pod.key}: {error}")
        if self._context.options.shortlist and not pod.has_soft_wishes:
            decision.shortlist(self._context.options.shortlist, next(self._turns))
        # No await from the decision to here, so no change can fall between it and its record.
        decision.hold(Until.CHOSEN)
        result = Filtered.of(decision, offer)
        for rule in result.rules:
            self._refusals.labels(rule).inc()
        for plugin in self._plugins:
            plugin.filtered(pod, result.passed)
        if result.error:
            self.waker.pause(pod)
        elif result.refused and not result.passed:
            self.waker.refused(pod, decision)
        else:
            self.waker.forget(pod)
            if pod.has_soft_wishes and some(decision.contended):
                self._narrowed.inc()
        self._cycle = _Cycle(
            pod, offer, decision, result.passed, self._context.clock() + CYCLE_LIMIT
        )
        log.debug("filtered", pod=pod.key, passed=len(result.passed), error=result.error)
        return result

    async def prioritize(self, pod: Pod, names: Sequence[str]) -> Values:
        cycle, self._cycle = self._cycle, None
        if (
            cycle
            and self._context.clock() < cycle.expires
            and (cycle.pod, cycle.passed) == (pod, names)
        ):
            offered = cycle.offer.positions
            return cycle.decision.scores(offered[cycle.decision.passed[offered]])
        offer = Offer(self._context.index, names)
        return (await self.examine(pod, offer)).scores(offer.positions)

    async def examine(self, pod: Pod, offer: Offer) -> Decision:
        """filter's decision, without its holds and its wait for other pods."""
        deadline = self._context.clock() + self._context.options.provider_budget
        return await self._answered_decision(pod, offer, Until.CHOSEN, deadline)

    async def preempt(self, pod: Pod, names: Sequence[str]) -> Sequence[str]:
        """The nodes worth evicting on. Victims free nothing that we count, so they play no part."""
        offer = Offer(self._context.index, names)
        try:
            decision = await self._settled_decision(pod, offer, Until.NOMINATED)
        except ApiError as error:
            log.warning("cannot judge a preemption", pod=pod.key, error=str(error))
            self.waker.adopt(pod)
            return []
        decision.hold(Until.NOMINATED)
        if some(decision.passed):
            self.waker.preempting(pod)
        elif names:
            self.waker.refused(pod, decision, widen=True)
            # The pod's condition gives only kube-scheduler's own reasons for these nodes.
            reasons = (
                f"{nodes.sum()} {each.refusal.reason}" for each, nodes in decision.failures()
            )
            message = f"Evicting pods would not help: {'; '.join(reasons)}"
            self._context.events.warn(Notice(PODS, pod.key, pod.uid, "PreemptionRefused", message))
        return offer.among(decision.passed)

    async def _answered_decision(
        self, pod: Pod, offer: Offer, until: Until, deadline: float
    ) -> Decision:
        """Calls that outlast the deadline run on, and their answers wake the pod."""
        clock = self._context.clock
        while True:
            decision = self.decide(pod, offer.mask())
            awaited = decision.ask(until) if decision.awaits_answers else None
            if not awaited or clock() >= deadline:
                return decision
            if not await self._context.signals.wait(awaited, deadline - clock()):
                deadline = clock()

    async def _settled_decision(self, pod: Pod, offer: Offer, until: Until) -> Decision:
        preempting = until is Until.NOMINATED
        clock = self._context.clock
        deadline = clock() + (PREEMPT_PATIENCE if preempting else PATIENCE)
        budget = self._context.options.provider_budget
        confirmed: set[Topic] = set()
        while True:
            asked = clock()
            decision = await self._answered_decision(pod, offer, until, asked + budget)
            budget -= clock() - asked
            if unconfirmed := decision.unconfirmed - confirmed:
                confirmed |= unconfirmed
                await self._context.cache.refresh(unconfirmed, PATIENCE)
                continue
            worth_waiting = decision.undecided or (pod.has_soft_wishes and some(decision.contended))
            if not worth_waiting or clock() >= deadline:
                return decision
            # Each of these gets one wait: the holds themselves, or the pod's preemption.
            occasions = {("preemption", pod.uid)} if preempting else decision.settling()
            occasions = {each for each in occasions if each not in self._overdue}
            if not occasions:
                return decision
            awaited = decision.depends_on if preempting else occasions
            if not await self._context.signals.wait(awaited, deadline - clock()):
                self._overdue.update(dict.fromkeys(occasions))
