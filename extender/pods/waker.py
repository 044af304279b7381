"""Gets kube-scheduler to try a refused pod again, by patching an annotation on it."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

import structlog
from prometheus_client import Counter, Gauge

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, Remembered
from extender.engine.pacing import TokenBucket
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.signals import Topic, pause_until
from extender.kube.client import ApiError
from extender.kube.events import Notice
from extender.kube.resources import PODS
from extender.pods.context import REST, Context
from extender.pods.pod import WAKE_ANNOTATION, Pod

log = structlog.get_logger()

# Longer than the pod watch can trail kube-scheduler's, so a pod still unseen is gone.
UNSEEN_POD_LIMIT = 60.0
THROTTLED_PAUSE = 1.0


@dataclass(frozen=True, slots=True)
class Waiter:
    pod: Pod
    nodes: Remembered
    """Where a change can help. kube-scheduler retries by itself when its own refusals end."""
    awaits_answers: bool = False
    """Even a refusal is worth a wake-up then, since the pod's reason says that it is waiting."""


class Waker:
    def __init__(self, context: Context, decide: Callable[[Pod, Mask], Decision]) -> None:
        options, clock = context.options, context.clock
        self._context = context
        self._decide = decide
        self.waiting = RequeueMap[Waiter](
            options.backoff, options.max_waiting_pods, clock, self._gave_up
        )
        self._bucket = TokenBucket(options.wake_rate, options.wake_burst, clock)
        self._work = asyncio.Event()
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
                    self.adopt(pod)

    def refused(self, pod: Pod, decision: Decision, *, widen: bool = False) -> None:
        """`widen` keeps the nodes of the pod's earlier refusal among those that can help."""
        nodes = decision.offered
        if widen and (entry := self.waiting.get(pod.uid)):
            nodes = nodes | entry.item.nodes.mask(self._context.index)
        self._record(Waiter(pod, Remembered(nodes), decision.awaits_answers), decision)
        if widen and not decision.awaits_answers:  # The decision covered only the added nodes.
            self.waiting.make_due(pod.uid, Cause.CHANGE)

    def adopt(self, pod: Pod) -> None:
        """Take in a pod whose refusal we have no record of, and wake it if it can run anywhere."""
        decision = self._decide(pod, self._context.index.known())
        self._record(Waiter(pod, Remembered(decision.offered)), decision)
        self.waiting.make_due(pod.uid, Cause.CHANGE)

    def preempting(self, pod: Pod) -> None:
        """The victims' leaving should get the pod retried. In case it does not, start the timer."""
        if entry := self.waiting.get(pod.uid):
            self.waiting.record(pod.uid, entry.item, pod.priority, entry.topics, timed=True)
            self._work.set()

    def pause(self, pod: Pod) -> None:
        """kube-scheduler will ask again by itself."""
        self._inherited.discard(pod.uid)
        if entry := self.waiting.get(pod.uid):
            self.waiting.watch(entry, frozenset())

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

    async def run(self) -> None:
        while True:
            self._work.clear()
            await pause_until(self._work, await self.step())

    async def step(self) -> float:
        """Deal with one due pod. Returns how long there will be nothing to do, barring changes."""
        if not self._context.acting:
            return REST
        if delay := self._bucket.delay():
            return delay
        due = self.waiting.pop()
        if not due:
            return self.waiting.next_alarm()
        entry, cause = due
        if cause is Cause.CHANGE:
            # Judged as late as possible: a pod woken just before may have taken the room.
            waiter = entry.item
            decision = self._decide(waiter.pod, waiter.nodes.mask(self._context.index))
            if not (decision.passed.any() or decision.awaits_answers or waiter.awaits_answers):
                self._record(waiter, decision)
                return 0
            self.waiting.watch(entry, frozenset())
        await self._wake(entry, cause)
        return 0

    def _record(self, waiter: Waiter, decision: Decision) -> None:
        pod = waiter.pod
        self._inherited.discard(pod.uid)
        cached = self._context.pods.get(pod.key)
        if not cached or cached.uid != pod.uid:
            self._unseen.setdefault(pod.uid, self._context.clock() + UNSEEN_POD_LIMIT)
        elif not cached.waiting:
            return
        timed = decision.retry_on_timer or decision.undecided is not None
        if not self.waiting.record(pod.uid, waiter, pod.priority, decision.depends_on, timed):
            self._overflows.inc()
        self._work.set()

    async def _wake(self, entry: Entry[Waiter], cause: Cause) -> None:
        pod = entry.item.pod
        now = datetime.now(UTC).isoformat()
        # With the UID, the patch fails on a new pod of the same name.
        patch = {"metadata": {"uid": pod.uid, "annotations": {WAKE_ANNOTATION: now}}}
        self._bucket.take()
        try:
            await self._context.client.merge_patch(PODS.path(pod.key), patch)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                self.forget(pod)
                return
            if error.status == HTTPStatus.TOO_MANY_REQUESTS:
                self._bucket.pause(error.retry_after or THROTTLED_PAUSE)
            log.warning("cannot wake a pod; will try again", pod=pod.key, error=str(error))
            self.waiting.failed(entry, cause)
            return
        entry.failures = 0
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
            self._work.set()

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid):
            self.forget(old)
        if not new:
            return
        self._unseen.pop(new.uid, None)
        if not new.waiting:
            self.forget(new)
        elif new.unschedulable and new.uid in self._inherited:
            self.adopt(new)
