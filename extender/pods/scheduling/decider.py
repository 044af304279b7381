"""Makes a pod's decision, and waits for what it lacks as far as the shared budget allows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from extender.engine.budget import BURST_SECONDS, Awaited, CallWaits
from extender.engine.decision import Decision
from extender.engine.nodes import Candidates, Mask, some
from extender.engine.plugins import PluginResult, Refusal, Verb
from extender.engine.rules import Blocked, Rule
from extender.engine.signals import Topic
from extender.kube.faults import describe
from extender.kube.resources import PODS
from extender.pods.cluster.deferred import LIMIT
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import UNSEEN, PodPlugin
from extender.pods.scheduling.pending import PendingPod
from extender.pods.scheduling.rereads import Reread, read_again
from extender.pods.volumes.rules.room import held

SOFT_CONSTRAINT_LIMIT = 3.0
"""Seconds for which a pod that could run is parked for a node that it may prefer."""

FAULT: Rule[Any] = Rule(
    "fault",
    requires="The extender does not fail on the pod",
    waits_for="the extender to be mended",
    remedy="the extender's log has the traceback",
)


class Decider:
    def __init__(self, context: Context, plugins: Sequence[PodPlugin]) -> None:
        self._context = context
        self._plugins = plugins

    def decide(self, pod: Pod, offered: Mask) -> Decision:
        """Reads memory, and reserves nothing."""
        if pod.problem:
            return self.blocked(offered, Blocked(LIMIT.refusal(f"node(s) refused: {pod.problem}")))
        try:
            return Decision(offered, [plugin.assess(pod, offered) for plugin in self._plugins])
        except Exception as error:
            return self.failed(pod, offered, error)

    def failed(self, pod: Pod, offered: Mask, error: Exception) -> Decision:
        """Reports the error, and refuses every node."""
        self._context.faults.failed(PODS, pod.key, pod.uid, error)
        why = f"node(s) refused: the extender failed on this pod: {describe(error)}"
        decision = self.blocked(offered, Blocked(FAULT.refusal(why)))
        decision.results[0].retry_on_timer = True
        return decision

    def blocked(
        self, offered: Mask, blocked: Blocked, reads: PluginResult | None = None
    ) -> Decision:
        """Refuses every node for one reason. `reads` has what that depends on."""
        return Decision(offered, [blocked.apply_to(reads or PluginResult(), self._context.index)])

    async def answered(self, pod: Pod, candidates: Candidates) -> Decision:
        """filter's decision, without its wait for other pods."""
        waits = CallWaits(self._context.wait_budget, self._context.signals)
        while True:
            decision = self.decide(pod, candidates.mask())
            if not await waits.wait(decision.ask(Verb.FILTER)):
                return decision

    async def settled(
        self, record: PendingPod, pod: Pod, decide: Callable[[], Decision], verb: Verb
    ) -> Decision:
        """Decides again after each wait. What outlasts the budget runs on, and wakes the pod."""
        waits = CallWaits(self._context.wait_budget, self._context.signals)
        while True:
            decision = decide()
            if doubted := decision.unconfirmed:
                reread = record.reread = read_again(self._context, pod.uid, record.reread, doubted)
                if reread and reread.outstanding:
                    if reread.failure or not await waits.wait([reread.awaited]):
                        return self._parked_for_reads(record, decision, reread)
                    continue
            in_doubt = self._worth_settling(record, pod, decision, verb)
            if await waits.wait([*decision.ask(verb), *in_doubt]):
                continue
            if not decision.not_yet:
                record.reread = None  # What was read has been used. The next attempt reads again.
            if in_doubt and some(decision.viable) and verb is Verb.FILTER:
                return self._parked_for_soft_constraints(record, decision, in_doubt)
            return decision

    def _worth_settling(
        self, record: PendingPod, pod: Pod, decision: Decision, verb: Verb
    ) -> list[Awaited]:
        if not some(decision.contended) or (some(decision.viable) and not pod.has_soft_constraints):
            return []
        awaited = decision.settling()
        if verb is Verb.PREEMPT and decision.undecided:
            # Some versions of kube-scheduler cannot be made to retry it, so it gets one long wait.
            end = self._first_wait(record, verb) + BURST_SECONDS
            awaited += (Awaited(topic, end) for topic in decision.depends_on)
        return awaited

    def _first_wait(self, record: PendingPod, verb: Verb) -> float:
        now, first = self._context.clock(), record.first_waits.get(verb)
        if first is None or now >= first + self._context.options.hold_timeout:
            first = record.first_waits[verb] = now
        return first

    def _parked_for_reads(self, record: PendingPod, decision: Decision, reread: Reread) -> Decision:
        why = "its claims and their volumes are being read"
        if reread.failure:
            why = f"its claims and their volumes cannot be read: {reread.failure}"
            record.reread = None
        refusal = UNSEEN.refusal(f"node(s) cannot take the pod yet: {why}")
        return self.parked(decision, refusal, [reread.awaited.topic])

    def _parked_for_soft_constraints(
        self, record: PendingPod, decision: Decision, in_doubt: list[Awaited]
    ) -> Decision:
        """The budget is spent, and a node that it may prefer is still reserved for others."""
        if self._context.clock() >= self._first_wait(record, Verb.FILTER) + SOFT_CONSTRAINT_LIMIT:
            return decision
        why = "node(s) cannot take the pod yet: a node that it may prefer is held for other claims"
        return self.parked(decision, held.refusal(why), (each.topic for each in in_doubt))

    def parked(self, decision: Decision, refusal: Refusal, topics: Iterable[Topic]) -> Decision:
        parking = Blocked(refusal, provisional=True).apply_to(PluginResult(), self._context.index)
        parking.depends_on.update(topics)
        parking.retry_on_timer = True
        for result in decision.results:  # They stay, to end the pod's earlier reservations.
            result.filters = []
        return Decision(decision.offered, [*decision.results, parking])
