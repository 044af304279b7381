"""Copies a pod's affinity and tolerations to its claims, where the storage controller reads them.

A write to a claim fails its pod's scheduling cycle. So a claim with several replicas, which needs
them to be provisioned, is written while its pod is held back, and any other after bind.
"""

import asyncio
from dataclasses import dataclass
from http import HTTPStatus

import structlog
from cachetools import TTLCache

from extender.engine.pacing import Backoff, TokenBucket
from extender.engine.requeue import Cause, RequeueMap
from extender.engine.signals import pause_until
from extender.kube.client import ApiError
from extender.kube.resources import CLAIMS
from extender.pods.claims import AFFINITY, TOLERATIONS, Claim, Preferences
from extender.pods.context import REST, Context
from extender.pods.pod import Pod
from extender.pods.storage.hwameistor import LVM_DRIVER
from extender.pods.storage.state import StorageState

log = structlog.get_logger()

WRITE_RATE = 50
BACKLOG = 500_000
TURN = 30.0
"""How long one pod's values stand against those of another pod that shares the claim."""


@dataclass(frozen=True, slots=True)
class _Write:
    claim_key: str
    wanted: Preferences
    only_if_missing: bool = False


class Annotator:
    def __init__(self, context: Context, state: StorageState) -> None:
        self._context = context
        self._state = state
        self._queue = RequeueMap[_Write](Backoff(1, 1), BACKLOG, context.clock, lambda _: None)
        self._bucket = TokenBucket(WRITE_RATE, WRITE_RATE, context.clock)
        self._work = asyncio.Event()
        self._turns: TTLCache[str, Pod] = TTLCache(BACKLOG, TURN, context.clock)
        self.failures: TTLCache[str, str] = TTLCache(10_000, 120, context.clock)
        """Why the last write to a claim failed, by its key."""
        context.pods.subscribe(self._on_pod)

    def wanted_on(self, claim: Claim, pod: Pod) -> Preferences:
        """What the claim must say before it is provisioned for this pod."""
        return self._whose_turn(claim, pod).preferences.over(claim.preferences)

    def write_now(self, claim: Claim, pod: Pod) -> None:
        if self._whose_turn(claim, pod) is pod:
            self._turns[claim.uid] = pod
            self._enqueue(_Write(claim.key, pod.preferences), urgent=True)

    def _whose_turn(self, claim: Claim, pod: Pod) -> Pod:
        """Two waiting pods that share a claim must not overwrite each other's values for ever."""
        first = self._turns.get(claim.uid, pod)
        cached = self._context.pods.get(first.key)
        still_waiting = cached and cached.uid == first.uid and cached.waiting
        return first if first.uid != pod.uid and still_waiting else pod

    def start(self) -> None:
        for pod in self._context.pods:
            self._write_later(pod, only_if_missing=True)

    async def run(self) -> None:
        while True:
            self._work.clear()
            await pause_until(self._work, await self.step())

    async def step(self) -> float:
        """Make one write. Returns how long there will be nothing to do, barring new ones."""
        if not self._context.acting:
            return REST
        if delay := self._bucket.delay():
            return delay
        if not (due := self._queue.pop()):
            return self._queue.next_alarm()
        entry, cause = due
        write = entry.item
        try:
            await self._write(write)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                log.warning("cannot annotate a claim", claim=write.claim_key, error=str(error))
                self.failures[write.claim_key] = str(error)
                self._bucket.pause(error.retry_after)
                self._queue.failed(entry, cause)
                return 0
        self.failures.pop(write.claim_key, None)
        if not entry.due:
            self._queue.forget(entry.uid)
        return 0

    async def _write(self, write: _Write) -> None:
        claim = self._state.claims.get(write.claim_key)
        if not claim or claim.skips_preferences or self._state.driver_of(claim) != LVM_DRIVER:
            return
        has = claim.preferences
        wanted = has.over(write.wanted) if write.only_if_missing else write.wanted.over(has)
        pairs = [
            (AFFINITY, wanted.affinity, has.affinity),
            (TOLERATIONS, wanted.tolerations, has.tolerations),
        ]
        if changes := {key: new for key, new, old in pairs if new != old}:
            self._bucket.take()
            patch = {"metadata": {"uid": claim.uid, "annotations": changes}}
            await self._context.client.merge_patch(CLAIMS.path(claim.key), patch)

    def _enqueue(self, write: _Write, *, urgent: bool) -> None:
        name = f"{write.claim_key} {urgent}"
        self._queue.record(name, write, int(urgent), frozenset(), timed=False)
        self._queue.make_due(name, Cause.CHANGE)
        self._work.set()

    def _write_later(self, pod: Pod, *, only_if_missing: bool) -> None:
        if pod.node and pod.live and pod.preferences != Preferences():
            for use in pod.claims:
                self._enqueue(_Write(use.key, pod.preferences, only_if_missing), urgent=False)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if not self._context.acting:  # Whoever leads has it in hand, or `start` will.
            return
        # A toleration can be added to a running pod.
        if new and (
            not old or (old.uid, old.node, old.preferences) != (new.uid, new.node, new.preferences)
        ):
            self._write_later(new, only_if_missing=False)
