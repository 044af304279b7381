"""Makes a pod's decision, and waits for what it lacks as far as the shared budget allows."""

from collections.abc import Iterable, Sequence
from typing import Any

from cachetools import TTLCache

from extender.engine.budget import AT_ONCE, Awaited, CallWaits
from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Mask, some
from extender.engine.plugins import Assessment, Refusal, Verb
from extender.engine.signals import Topic
from extender.kube.faults import describe
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.deferred import BUSY, LIMIT
from extender.pods.plugin import UNREADABLE, Blocked, PodPlugin
from extender.pods.pod import Pod
from extender.pods.rereads import UNSEEN, Reread, Rereads
from extender.pods.rules import Rule
from extender.pods.sampling.search import SAMPLE
from extender.pods.volumes.rules.room import held

REMEMBERED = 100_000
SOFT_CONSTRAINT_LIMIT = 3.0
"""How long a pod that could run is parked for a node that it may prefer."""


FAULT: Rule[Any] = Rule(
    "fault",
    requires="The extender does not fail on the pod",
    waits_for="the extender to be mended",
    remedy="the extender's log has the traceback",
)
RULES = [UNSEEN, UNREADABLE, LIMIT, BUSY, SAMPLE, FAULT]
"""Those that belong to no plugin."""


class Decider:
    def __init__(self, context: Context, plugins: Sequence[PodPlugin]) -> None:
        self._context = context
        self._plugins = plugins
        self._rereads = Rereads(context)
        self._first_waits: TTLCache[tuple[str, Verb], float] = TTLCache(
            REMEMBERED, context.options.hold_timeout, context.clock
        )

    def decide(self, pod: Pod, offered: Mask) -> Decision:
        """Reads memory, and promises nothing."""
        if pod.problem:
            refusal = LIMIT.refusal(f"node(s) refused: {pod.problem}")
            return Decision(offered, [Blocked(refusal).apply_to(Assessment(), self._context.index)])
        try:
            return Decision(offered, [plugin.assess(pod, offered) for plugin in self._plugins])
        except Exception as error:
            return self.failed(pod, offered, error)

    def failed(self, pod: Pod, offered: Mask, error: Exception) -> Decision:
        """Reports the error, and refuses every node."""
        self._context.faults.failed(PODS, pod.key, pod.uid, error)
        why = f"node(s) refused: the extender failed on this pod: {describe(error)}"
        assessment = Blocked(FAULT.refusal(why)).apply_to(Assessment(), self._context.index)
        assessment.retry_on_timer = True
        return Decision(offered, [assessment])

    async def answered(self, pod: Pod, candidates: Candidates) -> Decision:
        """filter's decision, without its wait for other pods."""
        waits = CallWaits(self._context.wait_budget, self._context.signals)
        while True:
            decision = self.decide(pod, candidates.mask())
            if not await waits.wait(decision.ask(Verb.FILTER)):
                return decision

    async def settled(self, pod: Pod, candidates: Candidates, verb: Verb) -> Decision:
        """What outlasts the wait runs on, and its end wakes the pod."""
        waits = CallWaits(self._context.wait_budget, self._context.signals)
        while True:
            decision = self.decide(pod, candidates.mask())
            if verb is Verb.PREEMPT:  # It is prepared for once it has its nomination.
                decision = Decision(decision.offered, decision.assessments, as_prepared=True)
            if reread := self._rereads.outstanding(pod, decision.unconfirmed):
                if reread.failure or not await waits.wait([reread.awaited]):
                    return self._parked_for_reads(pod, decision, reread)
                continue
            holds = self._worth_settling(pod, decision, verb)
            if await waits.wait([*decision.ask(verb), *holds]):
                continue
            if not decision.not_yet:
                self._rereads.forget(pod)
            if holds and some(decision.viable) and verb is Verb.FILTER:
                return self._parked_for_soft_constraints(pod, decision, holds)
            return decision

    def _worth_settling(self, pod: Pod, decision: Decision, verb: Verb) -> list[Awaited]:
        if not some(decision.contended) or (some(decision.viable) and not pod.has_soft_constraints):
            return []
        awaited = decision.settling()
        if verb is Verb.PREEMPT and decision.undecided:
            # Some versions of kube-scheduler cannot be made to retry it, so it gets one long wait.
            end = self._first_wait(pod, verb) + AT_ONCE
            awaited += (Awaited(topic, end) for topic in decision.depends_on)
        return awaited

    def _first_wait(self, pod: Pod, verb: Verb) -> float:
        return self._first_waits.setdefault((pod.uid, verb), self._context.clock())

    def _parked_for_reads(self, pod: Pod, decision: Decision, reread: Reread) -> Decision:
        why = "its claims and their volumes are being read"
        if reread.failure:
            why = f"its claims and their volumes cannot be read: {reread.failure}"
            self._rereads.forget(pod)
        refusal = UNSEEN.refusal(f"node(s) cannot take the pod yet: {why}")
        return self._parked(decision, refusal, [reread.awaited.topic])

    def _parked_for_soft_constraints(
        self, pod: Pod, decision: Decision, holds: list[Awaited]
    ) -> Decision:
        """The budget is spent, and a node that it may prefer is still held."""
        if self._context.clock() >= self._first_wait(pod, Verb.FILTER) + SOFT_CONSTRAINT_LIMIT:
            return decision
        why = "node(s) cannot take the pod yet: a node that it may prefer is held for other claims"
        return self._parked(decision, held.refusal(why), (each.topic for each in holds))

    def _parked(self, decision: Decision, refusal: Refusal, topics: Iterable[Topic]) -> Decision:
        parking = Blocked(refusal, provisional=True).apply_to(Assessment(), self._context.index)
        parking.depends_on.update(topics)
        parking.retry_on_timer = True
        for assessment in decision.assessments:  # They stay, to end the pod's earlier holds.
            assessment.conditions = []
        return Decision(decision.offered, [*decision.assessments, parking])
