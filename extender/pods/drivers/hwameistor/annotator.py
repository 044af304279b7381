"""Copies a pod's affinity and tolerations to its claims, where the storage controller reads them.

A write to a claim fails its pod's scheduling cycle. So a claim with several replicas, which needs
them to be provisioned, is written while its pod is held back, and any other after bind.
"""

from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import structlog
from cachetools import TTLCache

from extender.engine.pacing import Backoff, TokenBucket
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.worker import Worker, Write
from extender.kube.client import ApiError
from extender.kube.fields import Json
from extender.kube.indexes import namespace_of
from extender.kube.resources import CLAIMS
from extender.pods.affinity import AffinityAndTolerations
from extender.pods.claims import Claim
from extender.pods.context import Context
from extender.pods.drivers.hwameistor import claim_annotations
from extender.pods.drivers.hwameistor.records import LVM_DRIVER
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.pod import Pod

log = structlog.get_logger()

WRITE_RATE = 50
BACKLOG = 500_000
TURN = 30.0
"""How long one pod's values stand against those of another pod that shares the claim."""


@dataclass(frozen=True, slots=True)
class _Write:
    claim_key: str
    wanted: AffinityAndTolerations
    only_if_missing: bool = False


class Annotator:
    def __init__(self, context: Context, state: HwameiStorState) -> None:
        self._context = context
        self._state = state
        self._queue = RequeueMap[_Write](Backoff(1, 1), BACKLOG, context.clock, lambda _: None)
        self._bucket = TokenBucket(WRITE_RATE, WRITE_RATE, context.clock)
        self.worker = Worker(
            self._queue, self, self._bucket, context.clock, may_act=lambda: context.acting
        )
        self._turns: TTLCache[str, Pod] = TTLCache(BACKLOG, TURN, context.clock)
        self.failures: TTLCache[str, str] = TTLCache(10_000, 120, context.clock)
        """Why the last write to a claim failed, by its key."""
        context.claim_annotations += claim_annotations.KEYS
        context.pods.subscribe(self._on_pod)

    def wanted_on(self, claim: Claim, pod: Pod) -> AffinityAndTolerations:
        """What the claim must say before it is provisioned for this pod."""
        return self._whose_turn(claim, pod).affinity.over(claim_annotations.read(claim))

    def write_now(self, claim: Claim, pod: Pod) -> None:
        if self._whose_turn(claim, pod) is pod:
            self._turns[claim.uid] = pod
            self._enqueue(_Write(claim.key, pod.affinity), urgent=True)

    def _whose_turn(self, claim: Claim, pod: Pod) -> Pod:
        """Two waiting pods that share a claim must not overwrite each other's values for ever."""
        first = self._turns.get(claim.uid, pod)
        cached = self._context.pods.get(first.key)
        still_waiting = cached and cached.uid == first.uid and cached.waiting
        return first if first.uid != pod.uid and still_waiting else pod

    def start(self) -> None:
        for pod in self._context.pods:
            self._write_later(pod, only_if_missing=True)

    def attempt(self, entry: Entry[_Write], _cause: Cause) -> Write | None:
        claim = self._context.claims.get(entry.item.claim_key)
        if claim and (changes := self._changes(claim, entry.item)):
            return partial(self._write, entry, claim, changes)
        self._done(entry)
        return None

    def tenant(self, write: _Write) -> str:
        return namespace_of(write.claim_key)

    def failed(self, write: _Write, error: Exception) -> None:
        self.failures[write.claim_key] = str(error)
        if isinstance(error, ApiError):
            log.warning("cannot annotate a claim", claim=write.claim_key, error=str(error))
            self._bucket.pause(error.retry_after)
        else:
            claim = self._context.claims.get(write.claim_key)
            self._context.faults.failed(CLAIMS, write.claim_key, claim.uid if claim else "", error)

    def _changes(self, claim: Claim, write: _Write) -> Json:
        if claim_annotations.are_skipped(claim) or self._state.provisioner_of(claim) != LVM_DRIVER:
            return {}
        has = claim_annotations.read(claim)
        wanted = has.over(write.wanted) if write.only_if_missing else write.wanted.over(has)
        pairs = [
            (claim_annotations.AFFINITY, wanted.affinity, has.affinity),
            (claim_annotations.TOLERATIONS, wanted.tolerations, has.tolerations),
        ]
        return {key: new for key, new, old in pairs if new != old}

    async def _write(self, entry: Entry[_Write], claim: Claim, changes: Json) -> None:
        write, patch = entry.item, {"metadata": {"uid": claim.uid, "annotations": changes}}
        try:
            await self._context.client.merge_patch(CLAIMS.path(claim.key), patch)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        if entry.item == write:  # Else a newer one is due.
            self._done(entry)

    def _done(self, entry: Entry[_Write]) -> None:
        self.failures.pop(entry.item.claim_key, None)
        self._queue.forget(entry.uid)

    def _enqueue(self, write: _Write, *, urgent: bool) -> None:
        name = f"{write.claim_key} {urgent}"
        self._queue.record(name, write, int(urgent), frozenset(), timed=False)
        self._queue.make_due(name, Cause.CHANGE)
        self.worker.work.set()

    def _write_later(self, pod: Pod, *, only_if_missing: bool) -> None:
        if pod.node and pod.live and pod.affinity != AffinityAndTolerations():
            for use in pod.claims:
                self._enqueue(_Write(use.key, pod.affinity, only_if_missing), urgent=False)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not self._context.acting:  # Whoever leads has it in hand, or `start` will.
            return
        # A toleration can be added to a running pod.
        if new and (
            not old or (old.uid, old.node, old.affinity) != (new.uid, new.node, new.affinity)
        ):
            self._write_later(new, only_if_missing=False)
