"""Remembers what refused and parked pods wait for, and wakes each when a retry is worth it."""

from functools import partial
from http import HTTPStatus

import structlog

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, NodeBitset
from extender.engine.pacing import TokenBucket
from extender.engine.plugins import Verb
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.signals import Topic
from extender.engine.worker import Worker, Write
from extender.kube.client import ApiError
from extender.kube.fields import Fields
from extender.kube.resources import PODS
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling import wake_patches
from extender.pods.scheduling.decider import Decider
from extender.pods.scheduling.nominator import Nominator, nomination_changed
from extender.pods.scheduling.pending import FORGOTTEN, LastRefusal, PendingPod, PendingPods, State
from extender.pods.scheduling.sample_sizes import SMALLEST_SAMPLE
from extender.pods.scheduling.search import Search

log = structlog.get_logger()

THROTTLED_PAUSE = 1.0
UNJUDGED_RATE = 1
UNJUDGED_BURST = 10
PATCH_GAP = 0.05
"""A woken pod may take the room, so the next is not judged until this has passed or it is woken."""
PREEMPT_FOLLOWS = 0.25
"""Seconds after a refusal within which kube-scheduler calls preempt, if it has found victims."""
NOMINATION_SHOWS = 5.0
"""Seconds after preempt within which the pod shows its nomination, unless preemption failed."""

_PARKED = (State.PARKED, State.PREEMPTION_DEFERRED)
_WOKEN = (State.WOKEN, State.UNPARKED, State.RETRY_OWED)


def _reasons(decision: Decision) -> frozenset[str]:
    return frozenset(failed.refusal.reason for failed, _ in decision.failures())


class Waker:
    def __init__(
        self,
        context: Context,
        pending: PendingPods,
        decider: Decider,
        search: Search,
        nominator: Nominator,
    ) -> None:
        options, clock = context.options, context.clock
        self._context = context
        self._pending = pending
        self._decider = decider
        self._search = search
        self._nominator = nominator
        self.waiting = RequeueMap[PendingPod](
            options.backoff, options.max_waiting_pods, clock, self._gave_up
        )
        self._bucket = TokenBucket(options.wake_rate, options.wake_burst, clock)
        self.worker = Worker(
            self.waiting, self, self._bucket, clock, may_act=lambda: context.acting, gap=PATCH_GAP
        )
        self._unjudged = TokenBucket(UNJUDGED_RATE, UNJUDGED_BURST, clock)
        context.signals.subscribe(self._on_signal)
        context.pods.subscribe(self._on_pod)

        context.gauge("extender_waiting_pods", "Pods in the requeue map.", self.waiting.__len__)
        self._wakeups = context.counter("extender_wakeups", "Pods woken, by cause.", cause=())
        self._overflows = context.counter(
            "extender_waiting_pods_dropped", "Pods left out of the requeue map because it was full."
        )

    def start(self) -> None:
        for pod in self._context.pods:
            if pod.waiting and self._context.is_ours(pod):
                self._pending.of(pod).state = State.INHERITED
                self._on_pod(pod.key, None, pod)

    def passed(self, record: PendingPod) -> None:
        record.state, record.refusal = State.PASSED, None
        self.waiting.forget(record.pod.uid)

    def refused(
        self, record: PendingPod, decision: Decision, parked_for: str, sample: Mask | None = None
    ) -> None:
        """filter passed no node. If it was offered a sample, the decision covers the rest too."""
        nodes = NodeBitset(self._context.index, decision.offered if sample is None else sample)
        record.refusal = LastRefusal(nodes, _reasons(decision), parked_for, sample is not None)
        if parked_for or not self._still_evicting(record):
            record.state = State.PARKED if parked_for else State.REFUSED
        self._watch(record, decision)
        if sample is not None and (record.nomination.node or decision.awaits_answers):
            self._look_again(record)
        elif sample is not None and not parked_for:
            key = ("victims", record.pod.uid)
            self._context.deadlines.after(
                key, PREEMPT_FOLLOWS, partial(self._look_for_victims, key[1])
            )

    def cannot_preempt(self, record: PendingPod, decision: Decision, *, filtered: bool) -> None:
        """preempt kept no node. Those of the pod's earlier refusal can still help too."""
        index, earlier = self._context.index, record.refusal
        nodes, reasons = decision.offered, _reasons(decision)
        if earlier and record.state not in _WOKEN:
            nodes, reasons = nodes | earlier.nodes.mask(index), reasons | earlier.reasons
        parked_for = not_yet.reason if (not_yet := decision.not_yet) else ""
        sampled = bool(earlier and earlier.of_a_sample)
        record.refusal = LastRefusal(
            NodeBitset(index, nodes), reasons, parked_for, sampled, filtered
        )
        record.state = State.REFUSED
        self._watch(record, decision)
        if earlier and not parked_for:  # The decision covered only the added nodes.
            self._look_again(record)

    def defers_preemption(self, record: PendingPod, *, filtered: bool) -> bool:
        """Whether filter has parked the pod. It is then woken when that ends, however it ends."""
        if not record.refusal or record.state not in (*_PARKED, State.UNPARKED):
            return False
        record.refusal.filtered = filtered
        if record.state is State.UNPARKED:
            record.state = State.RETRY_OWED
            self._look_again(record)
        else:
            record.state = State.PREEMPTION_DEFERRED
        return self.waiting.get(record.pod.uid) is not None

    def preempting(self, record: PendingPod) -> None:
        """The victims' leaving should get the pod retried. In case it does not, start the timer."""
        if record.refusal and (entry := self.waiting.get(record.pod.uid)):
            record.state, record.refusal = State.EVICTING, LastRefusal(record.refusal.nodes)
            record.evicting_since = self._context.clock()
            self.waiting.record(entry.uid, record, record.pod.priority, entry.topics, timed=True)

    def tries(self, pod: Pod) -> int:
        entry = self.waiting.get(pod.uid)
        return entry.tries if entry else 0

    def attempt(self, entry: Entry[PendingPod], cause: Cause) -> Write | None:
        record = entry.item
        if not (refusal := record.refusal):
            return None
        if cause is Cause.CHANGE or not self._retries_unjudged(record, refusal):
            # Judged as late as possible: a pod woken just before may have taken the room.
            if not self._judge(record, refusal, cause):
                return None
            self.waiting.watch(
                entry, {nomination_changed(entry.uid)} if record.nomination.node else set()
            )
        if record.state is not State.EVICTING:
            record.state = State.UNPARKED if record.state in _PARKED else State.WOKEN
        return partial(self._wake, record, refusal, cause)

    def tenant(self, record: PendingPod) -> str:
        return record.pod.namespace

    def failed(self, record: PendingPod, error: Exception) -> None:
        pod = record.pod
        if not isinstance(error, ApiError):
            self._context.faults.failed(PODS, pod.key, pod.uid, error)
        elif error.status == HTTPStatus.NOT_FOUND:
            self._pending.forget(pod.uid)
        else:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                self._bucket.pause(error.retry_after or THROTTLED_PAUSE)
            log.warning("cannot wake a pod; will try again", pod=pod.key, error=str(error))

    def _judge(self, record: PendingPod, refusal: LastRefusal, cause: Cause) -> bool:
        """Whether to wake the pod. It also settles which node to nominate first, if any."""
        pod, index, node = record.pod, self._context.index, ""
        if refusal.of_a_sample:
            decision = self._search.decide(record, pod, index.nowhere())
            if decision.can_advance:
                node = self._search.node_to_nominate(record, decision)
            elif (
                record.state is State.REFUSED
                and ("victims", pod.uid) not in self._context.deadlines
            ):
                node = "" if decision.not_yet else self._search.node_to_evict_on(record, decision)
        else:
            decision = self._decider.decide(pod, refusal.nodes.mask(index))
        if node:
            self._nominator.intend(record, node)
        elif record.state not in _WOKEN:
            self._nominator.withdraw(record)
        if node or self._should_wake(record, refusal, decision, cause):
            return True
        decision.ask(Verb.FILTER)  # Outside the cycle, and the answer brings us back.
        decision.conclude(Verb.FILTER)
        if not decision.not_yet:
            refusal.parked_for = ""
            record.state = State.REFUSED if record.state is State.PARKED else record.state
        self._watch(record, decision)
        return False

    def _should_wake(
        self, record: PendingPod, refusal: LastRefusal, decision: Decision, cause: Cause
    ) -> bool:
        """Whether another attempt would get the pod a node, or a truer reason."""
        if decision.can_advance:
            # With nothing left to nominate, one sample after another would be tried without end.
            return not refusal.of_a_sample or self._nominator.may_nominate(record)
        if self._context.assumed.basis_of(record.pod) is Basis.INHERITED:
            return True  # Until filter sees it again, room is reserved in case it is in flight.
        if record.state in (State.PREEMPTION_DEFERRED, State.RETRY_OWED) and not decision.not_yet:
            return True
        if refusal.parked_for:
            return refusal.parked_for not in _reasons(decision)
        unwatched = cause is Cause.TIMER or decision.awaits_answers
        return unwatched and not _reasons(decision) <= refusal.reasons

    def _retries_unjudged(self, record: PendingPod, refusal: LastRefusal) -> bool:
        """A few timed retries go through kube-scheduler. A crowd's are made in memory."""
        if record.state is State.EVICTING:
            return True
        if refusal.of_a_sample or refusal.parked_for or self._unjudged.delay():
            return False
        self._unjudged.take()
        return True

    def _still_evicting(self, record: PendingPod) -> bool:
        """A retry while its victims leave sees only the other nodes, and calls no preempt.

        kube-scheduler can miss that they have gone if it happens during that retry.
        """
        recent = self._context.clock() < record.evicting_since + NOMINATION_SHOWS
        return record.state is State.EVICTING and bool(recent or record.pod.nominated_node)

    def _look_for_victims(self, uid: str) -> None:
        if (record := self._pending.get(uid)) and record.state is State.REFUSED:
            self._look_again(record)

    def _look_again(self, record: PendingPod) -> None:
        self.waiting.make_due(record.pod.uid, Cause.CHANGE)

    def _watch(self, record: PendingPod, decision: Decision) -> None:
        pod, topics = record.pod, decision.depends_on
        timed = decision.retry_on_timer or record.state is State.EVICTING
        if self._pending.get(pod.uid) is not record:
            return
        if not self.waiting.record(pod.uid, record, pod.priority, topics, timed):
            self._overflows.inc()

    async def _wake(self, record: PendingPod, refusal: LastRefusal, cause: Cause) -> None:
        client, pod = self._context.client, record.pod
        await self._nominator.write(record, "sample")
        current = await wake_patches.annotate(client, pod)
        if not refusal.filtered:
            await wake_patches.end_a_nomination(client, pod, Fields(current))
        self._wakeups.labels(cause.name.lower()).inc()
        log.info("woke", pod=pod.key, cause=cause.name.lower())

    def _gave_up(self, entry: Entry[PendingPod]) -> None:
        message = (
            f"Still refused after {entry.tries} retries (numRetriesOnFailure). "
            "The pod is still woken when something that it waits for changes."
        )
        self._context.warn(entry.item.pod, "RetriesExhausted", message)

    def _on_signal(self, topic: Topic) -> None:
        if topic[0] == FORGOTTEN:
            self.waiting.forget(topic[1])
        else:
            self.waiting.notify(topic)

    def _on_pod(self, _key: str, _old: Pod | None, new: Pod | None) -> None:
        """Take in a pod that the previous leader refused, and wake it if it can run anywhere."""
        record = self._pending.get(new.uid) if new and new.unschedulable else None
        if record and record.state is State.INHERITED:
            index, sampled = self._context.index, self._context.nodes.count > SMALLEST_SAMPLE
            # Like any parked pod, it is owed a final reason and its chance to preempt.
            parked = (new and new.parked) or (record.refusal and record.refusal.parked_for)
            record.refusal = LastRefusal(
                NodeBitset(index, index.known()),
                parked_for="a reason from before we began to lead" if parked else "",
                of_a_sample=sampled,
            )
            record.state = State.REFUSED
            self._watch(record, Decision(index.known(), ()))
            self._look_again(record)
