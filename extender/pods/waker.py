"""Remembers refused and parked pods, and wakes each when there is news for it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Self

import structlog
from prometheus_client import Counter, Gauge

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, NodeBitset
from extender.engine.pacing import TokenBucket
from extender.engine.plugins import Verb
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.signals import Topic
from extender.engine.worker import Worker, Write
from extender.kube.client import ApiError
from extender.kube.events import Notice
from extender.kube.fields import Fields
from extender.kube.resources import PODS
from extender.pods import wake_patches
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.sampling.nominations import Nomination, Nominations
from extender.pods.sampling.search import MISSED, Searches

log = structlog.get_logger()

# Longer than the pod watch can trail kube-scheduler's, so a pod still unseen is gone.
UNSEEN_POD_LIMIT = 60.0
THROTTLED_PAUSE = 1.0
UNJUDGED_RATE = 1
UNJUDGED_BURST = 10
PATCH_GAP = 0.05
"""A woken pod may take the room, so the next is not judged until this has passed or it is woken."""


@dataclass(slots=True)
class Waiter:
    pod: Pod
    nodes: NodeBitset
    """Where a change can help. kube-scheduler retries by itself when its own refusals end."""
    told: frozenset[str] = frozenset()
    """The reasons that it was given."""
    parked: str = ""
    """The one among them that is to end soon, if any."""
    may_evict: bool = True
    """False while a node that needs no eviction may yet take it."""
    would_evict: bool = False
    """Its preemption was put off, so even a refusal is news."""
    unfiltered: bool = False
    """kube-scheduler's own filters kept it off every node."""
    evicting: bool = False
    """Nothing that we see tells when its victims have made room."""
    sampled: bool = False
    """`nodes` may be a sample, so a change elsewhere can help too."""
    woken: bool = False

    @classmethod
    def after(cls, pod: Pod, nodes: Mask, decision: Decision) -> Self:
        parked = not_yet.reason if (not_yet := decision.not_yet) else ""
        return cls(pod, NodeBitset(nodes), _reasons(decision), parked)

    def is_news(self, decision: Decision, cause: Cause) -> bool:
        """Whether another attempt would get it a node, or a truer reason."""
        if decision.can_advance or (self.would_evict and not decision.not_yet):
            return True
        if self.parked:
            return self.parked not in _reasons(decision)
        unwatched = cause is Cause.TIMER or decision.awaits_answers
        return unwatched and not _reasons(decision) <= self.told


def _reasons(decision: Decision) -> frozenset[str]:
    return frozenset(failed.refusal.reason for failed, _ in decision.failures())


class Waker:
    def __init__(
        self,
        context: Context,
        decide: Callable[[Pod, Mask], Decision],
        searches: Searches,
        nominations: Nominations,
    ) -> None:
        options, clock = context.options, context.clock
        self._context = context
        self._decide = decide
        self._searches = searches
        self._nominations = nominations
        self.waiting = RequeueMap[Waiter](
            options.backoff, options.max_waiting_pods, clock, self._gave_up
        )
        self._bucket = TokenBucket(options.wake_rate, options.wake_burst, clock)
        self.worker = Worker(
            self.waiting, self, self._bucket, clock, may_act=lambda: context.acting, gap=PATCH_GAP
        )
        self._unjudged = TokenBucket(UNJUDGED_RATE, UNJUDGED_BURST, clock)
        self._unseen: dict[str, float] = {}  # In the order of their deadlines.
        # Pods that waited at start-up: our predecessor's refusal may not show on them yet.
        self._inherited: set[str] = set()
        context.signals.subscribe(self._on_signal)
        context.pods.subscribe(self._on_pod)

        Gauge(
            "extender_waiting_pods", "Pods in the requeue map.", registry=context.metrics
        ).set_function(lambda: len(self.waiting))
        self._wakeups = Counter(
            "extender_wakeups", "Pods woken, by cause.", ["cause"], registry=context.metrics
        )
        self._overflows = Counter(
            "extender_waiting_pods_dropped",
            "Pods left out of the requeue map because it was full.",
            registry=context.metrics,
        )

    def start(self) -> None:
        for pod in self._context.pods:
            if pod.waiting and pod.scheduler in self._context.options.scheduler_names:
                self._inherited.add(pod.uid)
                if pod.unschedulable:
                    self._adopt(pod)

    def refused(self, pod: Pod, decision: Decision) -> None:
        """filter passed no node."""
        waiter = Waiter.after(pod, decision.offered, decision)
        waiter.may_evict = not waiter.parked
        self._record(waiter, decision)

    def refused_a_sample(self, pod: Pod, sample: Decision, beyond: Decision, parked: str) -> None:
        """Nobody is evicted for it while a node elsewhere may take it as it is."""
        waiter = Waiter.after(pod, sample.offered, beyond)
        waiter.told |= _reasons(sample)
        waiter.parked, waiter.sampled = parked or waiter.parked, True
        missed = parked == MISSED.reason
        waiter.may_evict = not waiter.parked or (missed and self._searches.is_evicting(pod))
        self._record(waiter, beyond)
        # A prompt retry can still show a nomination whose end we have already seen.
        outdated = pod.nominated_node not in ("", self._current(pod).nominated_node)
        if missed or outdated or beyond.awaits_answers:
            self._look_again(pod)

    def cannot_preempt(self, pod: Pod, decision: Decision, *, filtered: bool) -> None:
        """preempt kept no node. Those of the pod's earlier refusal can still help too."""
        waiter = Waiter.after(pod, decision.offered, decision)
        waiter.unfiltered = not filtered
        if (entry := self.waiting.get(pod.uid)) and not entry.item.woken:
            waiter.nodes = NodeBitset(decision.offered | entry.item.nodes.mask(self._context.index))
            waiter.told |= entry.item.told
        waiter.sampled = entry is not None and entry.item.sampled
        self._record(waiter, decision)
        if entry and not waiter.parked:  # The decision covered only the added nodes.
            self._look_again(pod)

    def awaits_its_turn(self, pod: Pod, *, filtered: bool) -> bool:
        """Whether filter has parked it. It is then woken when that ends, however it ends."""
        entry = self.waiting.get(pod.uid)
        if not entry or entry.item.may_evict:
            return False
        waiter = entry.item
        waiter.would_evict, waiter.unfiltered = True, not filtered
        if waiter.woken:  # We cannot tell whether kube-scheduler has acted on that yet.
            waiter.may_evict = True
            self._look_again(pod)
        return True

    def preempting(self, pod: Pod) -> None:
        """The victims' leaving should get the pod retried. In case it does not, start the timer."""
        if entry := self.waiting.get(pod.uid):
            waiter = Waiter(pod, entry.item.nodes, evicting=True)
            self.waiting.record(pod.uid, waiter, pod.priority, entry.topics, timed=True)
            self.worker.work.set()

    def forget(self, pod: Pod) -> None:
        self._inherited.discard(pod.uid)
        self._unseen.pop(pod.uid, None)
        self.waiting.forget(pod.uid)

    def tries(self, pod: Pod) -> int:
        entry = self.waiting.get(pod.uid)
        return entry.tries if entry else 0

    def tick(self) -> None:
        now = self._context.clock()
        overdue = itertools.takewhile(lambda uid: self._unseen[uid] <= now, self._unseen)
        for uid in list(overdue):
            del self._unseen[uid]
            self.waiting.forget(uid)

    def attempt(self, entry: Entry[Waiter], cause: Cause) -> Write | None:
        waiter, nomination = entry.item, None
        if cause is Cause.CHANGE or waiter.sampled or not self._retries_unjudged(waiter):
            # Judged as late as possible: a pod woken just before may have taken the room.
            decide = self._searches.look if waiter.sampled else self._decide
            pod = self._current(waiter.pod) if waiter.sampled else waiter.pod
            decision = decide(pod, waiter.nodes.mask(self._context.index))
            if not waiter.is_news(decision, cause):
                decision.ask(Verb.FILTER)  # Outside the cycle, and the answer brings us back.
                decision.conclude(Verb.FILTER)
                if not decision.not_yet:
                    waiter.parked, waiter.may_evict = "", True
                self._record(waiter, decision)
                return None
            if waiter.sampled and decision.can_advance:
                if self._searches.must_wait(pod):
                    self._record(waiter, decision)
                    return None
                missed = waiter.parked == MISSED.reason
                nomination = self._searches.advance(pod, decision, missed=missed)
            self.waiting.watch(entry, frozenset())
        waiter.woken = True
        return partial(self._wake, waiter, cause, nomination)

    def tenant(self, waiter: Waiter) -> str:
        return waiter.pod.namespace

    def failed(self, waiter: Waiter, error: Exception) -> None:
        pod = waiter.pod
        if not isinstance(error, ApiError):
            self._context.faults.failed(PODS, pod.key, pod.uid, error)
        elif error.status == HTTPStatus.NOT_FOUND:
            self.forget(pod)
        else:
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                self._bucket.pause(error.retry_after or THROTTLED_PAUSE)
            log.warning("cannot wake a pod; will try again", pod=pod.key, error=str(error))

    def _current(self, pod: Pod) -> Pod:
        cached = self._context.pods.get(pod.key)
        return cached if cached and cached.uid == pod.uid else pod

    def _retries_unjudged(self, waiter: Waiter) -> bool:
        """A few timed retries go through kube-scheduler. A crowd's are made in memory."""
        if waiter.evicting:
            return True
        if waiter.parked or self._unjudged.delay():
            return False
        self._unjudged.take()
        return True

    def _adopt(self, pod: Pod) -> None:
        """Take in a pod whose refusal we have no record of, and wake it if it can run anywhere."""
        known = self._context.index.known()
        self._record(Waiter(pod, NodeBitset(known)), Decision(known, ()))
        self._look_again(pod)

    def _look_again(self, pod: Pod) -> None:
        self.waiting.make_due(pod.uid, Cause.CHANGE)
        self.worker.work.set()

    def _record(self, waiter: Waiter, decision: Decision) -> None:
        pod = waiter.pod
        self._inherited.discard(pod.uid)
        cached = self._context.pods.get(pod.key)
        if not cached or cached.uid != pod.uid:
            self._unseen.setdefault(pod.uid, self._context.clock() + UNSEEN_POD_LIMIT)
        elif not cached.waiting:
            return
        topics, timed = decision.depends_on, decision.retry_on_timer
        if not self.waiting.record(pod.uid, waiter, pod.priority, topics, timed):
            self._overflows.inc()
        if timed:
            self.worker.work.set()

    async def _wake(self, waiter: Waiter, cause: Cause, nomination: Nomination | None) -> None:
        client, pod = self._context.client, waiter.pod
        if nomination:
            await self._nominations.write(nomination, "sample")
        current = await wake_patches.annotate(client, pod)
        if waiter.unfiltered:
            await wake_patches.end_a_nomination(client, pod, Fields(current))
        self._wakeups.labels(cause.name.lower()).inc()
        log.info("woke", pod=pod.key, cause=cause.name.lower())

    def _gave_up(self, entry: Entry[Waiter]) -> None:
        message = (
            f"Still refused after {entry.tries} retries (numRetriesOnFailure). "
            "The pod is still woken when something that it waits for changes."
        )
        notice = Notice(PODS, entry.item.pod.key, entry.uid, "RetriesExhausted", message)
        self._context.events.warn(notice)

    def _on_signal(self, topic: Topic) -> None:
        if self.waiting.notify(topic):
            self.worker.work.set()

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid):
            self.forget(old)
        if not new:
            return
        self._unseen.pop(new.uid, None)
        if not new.waiting:
            self.forget(new)
        elif new.unschedulable and new.uid in self._inherited:
            self._adopt(new)
