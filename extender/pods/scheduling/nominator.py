"""Writes our nominations and ends them. Those of preemption and of a binding are left alone.

kube-scheduler tries a pod's nominated node first and alone, whoever named it. The pod's managed
fields say who did, so a new leader knows its predecessor's nominations too.
"""

import asyncio
from functools import partial
from http import HTTPStatus

import structlog

from extender.engine.pacing import Backoff
from extender.engine.signals import Topic
from extender.kube.client import USER_AGENT, ApiError
from extender.kube.fields import Json
from extender.kube.resources import PODS
from extender.pods.cluster.assumed import NOMINEES, Basis
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.pending import PendingPod, PendingPods
from extender.pods.scheduling.wake_patches import NO_NODE, NOMINATION

log = structlog.get_logger()

LIFETIME = 30.0
"""Seconds for kube-scheduler to try a nomination: three times its longest backoff."""
CYCLE_END = 1.0
"""Seconds within which a failed cycle clears a nomination itself, which saves us the write."""
CLEAR_RETRY = 5.0
CLEARS_AT_ONCE = 8
MOST_REJECTIONS = 24
"""In one round. kube-scheduler has filters that the model lacks, such as attach limits."""
ROUNDS = Backoff(first=5, last=300)
_OVERTAKEN = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.UNPROCESSABLE_ENTITY)


def nomination_changed(uid: str) -> Topic:
    """The pod's nomination has ended, or the nodes that were rejected for it may be tried again."""
    return ("nomination", uid)


class Nominator:
    def __init__(self, context: Context, pending: PendingPods) -> None:
        self._context = context
        self._pending = pending
        self.clearing: dict[str, asyncio.Task[None]] = {}
        """By the UID of the pod."""
        self._made = context.counter(
            "extender_nominations", "Nominations, by cause.", cause=("ahead", "sample")
        )
        context.pods.subscribe(self._on_pod)

    def start(self) -> None:
        """Take over the previous leader's nominations."""
        context = self._context
        for pod in context.pods:
            ours = pod.nominated_by == USER_AGENT and context.is_ours(pod)
            if ours and pod.waiting:
                record, node = self._pending.of(pod), pod.nominated_node
                # Preemption writes nothing if it picks the node that is nominated already.
                record.nomination.preempted = any(
                    other.deleting and other.priority < pod.priority
                    for other in context.model.pods_on(node)
                )
                if not record.nomination.preempted:
                    self._set_node(record, node)
            elif ours:
                self._clear_later(pod, 0)

    def may_nominate(self, record: PendingPod) -> bool:
        pod = record.pod
        ours = pod.nominated_by == USER_AGENT and not record.nomination.preempted
        free = ours or pod.nominated_node in ("", NO_NODE)
        return free and len(record.nomination.rejected) < MOST_REJECTIONS

    def intend(self, record: PendingPod, node: str, basis: Basis = Basis.NOMINATING) -> None:
        """From now on the node's room is kept for the pod, though `write` has yet to follow."""
        assumed = self._context.assumed
        if node != record.nomination.node:
            self._set_node(record, node)
        if assumed.basis_of(record.pod) is not Basis.KEPT:
            assumed.assume(record.pod, basis, self._context.index.only([node]))

    async def write(self, record: PendingPod, cause: str) -> None:
        """Write the intended nomination, unless someone else's has come first. Raises ApiError."""
        pod, node, assumed = record.pod, record.nomination.node, self._context.assumed
        if not node or not self.may_nominate(record):
            return
        if pod.nominated_node != node:
            try:
                written = await self._patch(pod, {"op": "add", "path": NOMINATION, "value": node})
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                log.warning("cannot nominate", pod=pod.key, error=str(error))  # By a webhook.
                self.reject(record)
                return
            if not written:  # The watch will show what has become of the pod.
                return
            self._made.labels(cause).inc()
        if record.nomination.node == node and assumed.basis_of(pod) is Basis.NOMINATING:
            assumed.assume(pod, Basis.NOMINATED, self._context.index.only([node]))

    def reject(self, record: PendingPod) -> None:
        """kube-scheduler would not take the nominated node, so leave it out for this round."""
        record.nomination.rejected.add(record.nomination.node)
        self.withdraw(record)
        self.begin_round(record)

    def begin_round(self, record: PendingPod) -> None:
        deadlines, key = self._context.deadlines, ("nomination round", record.pod.uid)
        if key not in deadlines:
            pause = ROUNDS.delay(record.nomination.rounds)
            deadlines.after(key, pause, partial(self._end_round, record.pod.uid))

    def withdraw(self, record: PendingPod) -> None:
        pod, assumed = record.pod, self._context.assumed
        if record.nomination.node:
            record.nomination.node = ""
            if assumed.basis_of(pod) in NOMINEES:
                assumed.forget(pod)
            self._clear_later(pod, CYCLE_END)

    def yield_to_preemption(self, record: PendingPod) -> None:
        self.withdraw(record)
        record.nomination.preempted = True

    def _set_node(self, record: PendingPod, node: str) -> None:
        record.nomination.node, record.nomination.cleared = node, 0
        record.nomination.recent = (node, *record.nomination.recent[:2])
        uid = record.pod.uid
        self._context.deadlines.after(("nomination", uid), LIFETIME, partial(self._expire, uid))

    def _expire(self, uid: str) -> None:
        if not (record := self._pending.get(uid)) or not record.nomination.node:
            return
        entry = self._context.assumed.get(uid)
        if entry and entry.basis in (Basis.PASSED, Basis.BINDING):
            self._set_node(record, record.nomination.node)  # It was used, and may be the binding's.
        else:
            self.reject(record)
            self._context.signals.emit(nomination_changed(uid))

    def _end_round(self, uid: str) -> None:
        if record := self._pending.get(uid):
            record.nomination.rejected.clear()
            record.nomination.no_victims = False
            record.nomination.rounds += 1
            self._context.signals.emit(nomination_changed(uid))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not (old and new and (old.nominated_node or new.nominated_node)):
            return
        record = self._pending.get(new.uid)
        if record and new.nominated_node != old.nominated_node:
            self._nomination_changed(record, old.nominated_node)
        if (old.node, old.nominated_node) != (new.node, new.nominated_node) and self._is_stale(new):
            self._clear_later(new, 0 if new.node else CYCLE_END)

    def _nomination_changed(self, record: PendingPod, was: str) -> None:
        pod, nomination = record.pod, record.nomination
        if pod.nominated_node not in ("", NO_NODE) and pod.nominated_by != USER_AGENT:
            self.withdraw(record)
        elif not pod.nominated_node and was != NO_NODE:
            nomination.preempted = False
            # The cycle before the nomination may have cleared it late. A second time, a new cycle
            # has failed on kube-scheduler's own filters without calling us.
            nomination.cleared += was == nomination.node
            if nomination.node and nomination.cleared > 1:
                self.reject(record)
            self._context.signals.emit(nomination_changed(pod.uid))

    def _is_stale(self, pod: Pod) -> bool:
        """Whether it has a nomination of ours that serves no purpose."""
        if pod.nominated_by != USER_AGENT or pod.nominated_node in (pod.node, NO_NODE):
            return False
        record, entry = self._pending.get(pod.uid), self._context.assumed.get(pod.uid)
        intended = record and (record.nomination.node or record.nomination.preempted)
        going_there = entry and entry.on_its_way and entry.node == pod.nominated_node
        return not (intended or going_there)

    def _clear_later(self, pod: Pod, seconds: float) -> None:
        self._context.deadlines.after(
            ("nomination", pod.uid), seconds, partial(self._clear, pod.key)
        )

    def _clear(self, key: str) -> None:
        pod = self._context.pods.get(key)
        if not pod or not self._context.acting or not self._is_stale(pod):
            return
        if len(self.clearing) >= CLEARS_AT_ONCE or pod.uid in self.clearing:
            self._clear_later(pod, CYCLE_END)
        else:
            self.clearing[pod.uid] = asyncio.create_task(self._write_clear(pod))

    async def _write_clear(self, pod: Pod) -> None:
        try:
            await self._patch(pod, {"op": "remove", "path": NOMINATION})
        except ApiError as error:
            log.warning("cannot clear a nomination; will try again", pod=pod.key, error=str(error))
            self._clear_later(pod, CLEAR_RETRY)
        finally:
            del self.clearing[pod.uid]

    async def _patch(self, pod: Pod, step: Json) -> bool:
        """False if the pod's node or nomination is no longer as we know it."""
        known = {
            "/metadata/uid": pod.uid,
            "/spec/nodeName": pod.node,
            NOMINATION: pod.nominated_node,
        }
        tests = [{"op": "test", "path": k, "value": v or None} for k, v in known.items()]
        try:
            path = f"{PODS.path(pod.key)}/status"
            patched = await self._context.client.json_patch(path, [*tests, step])
        except ApiError as error:
            if error.status not in _OVERTAKEN:
                raise
            return False
        self._context.cache.accept(PODS.kind, patched)
        return True
