"""Writes annotations to claims, each time against the claim as the API server has it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

import structlog
from cachetools import TTLCache

from extender.engine.pacing import Backoff, TokenBucket
from extender.engine.requeue import Cause, Entry, RequeueMap
from extender.engine.worker import Worker, Write
from extender.kube.client import ApiError
from extender.kube.faults import describe
from extender.kube.fields import Fields
from extender.kube.indexes import namespace_of
from extender.kube.resources import CLAIMS
from extender.pods.cluster.claims import Claim, read_claim
from extender.pods.framework.context import Context

log = structlog.get_logger()

WRITE_RATE = 50
BACKLOG = 500_000
CONFLICTS = 4
AFTER_FAILURE = Backoff(first=1, last=30)

Changes = Mapping[str, str | None]
"""Annotations by key. None removes one."""


class ObsoleteEdit(Exception):
    """The claim has moved on, so neither this edit nor those after it are wanted."""


@dataclass(frozen=True, slots=True)
class Edit:
    claim_key: str
    changes: Callable[[Claim], Changes]
    """May raise ObsoleteEdit."""


@dataclass(frozen=True, slots=True)
class _Job:
    name: str
    edits: Sequence[Edit]
    undo: Callable[[], None] | None = None
    """Given if a pod waits for it. It is then tried once, since its choices go stale."""


@dataclass(frozen=True, slots=True)
class _Failure:
    message: str
    count: int


class ClaimWriter:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._queue = RequeueMap[_Job](Backoff(1, 1), BACKLOG, context.clock, lambda _: None)
        self._bucket = TokenBucket(WRITE_RATE, WRITE_RATE, context.clock)
        self.worker = Worker(
            self._queue, self, self._bucket, context.clock, may_act=lambda: context.acting
        )
        self._writing: set[str] = set()
        self._failures: TTLCache[str, _Failure] = TTLCache(10_000, 120, context.clock)

    def now(self, edits: Sequence[Edit], undo: Callable[[], None]) -> None:
        """In order, ahead of the others. However it ends, those who watch the claims hear of it."""
        self._writing.update(each.claim_key for each in edits)
        self._enqueue(_Job(edits[0].claim_key, edits, undo), priority=1)

    def later(self, purpose: str, edit: Edit) -> None:
        """It replaces an earlier one of that purpose, and is tried until it works."""
        self._enqueue(_Job(f"{edit.claim_key} {purpose}", [edit]), priority=0)

    def is_writing(self, claim_key: str) -> bool:
        return claim_key in self._writing

    def in_backoff(self, claim_key: str) -> bool:
        """Whether a write that a pod waited for has just failed."""
        return ("claim write", claim_key) in self._context.deadlines

    def failure(self, claim_key: str) -> str:
        """Why the last write that a pod waited for failed."""
        failure = self._failures.get(claim_key)
        return failure.message if failure else ""

    def attempt(self, entry: Entry[_Job], _cause: Cause) -> Write | None:
        job = entry.item
        claim = self._context.claims.get(job.edits[0].claim_key)
        if job.undo or (claim and job.edits[0].changes(claim)):
            return partial(self._write, entry, job)
        self._queue.forget(entry.uid)
        return None

    def tenant(self, job: _Job) -> str:
        return namespace_of(job.name)

    def failed(self, job: _Job, error: Exception) -> None:
        key, context = job.edits[0].claim_key, self._context
        if isinstance(error, ApiError):
            log.warning("cannot annotate a claim", claim=key, error=str(error))
            self._bucket.pause(error.retry_after)
        else:
            claim = context.claims.get(key)
            context.faults.failed(CLAIMS, key, claim.uid if claim else "", error)
        if job.undo:
            count = earlier.count if (earlier := self._failures.get(key)) else 0
            message = str(error) if isinstance(error, ApiError) else describe(error)
            self._failures[key] = _Failure(message, count + 1)
            wake = partial(context.signals.emit, (CLAIMS.kind, key))
            context.deadlines.after(("claim write", key), AFTER_FAILURE.delay(count), wake)
            self._end(job)
            job.undo()

    async def _write(self, entry: Entry[_Job], job: _Job) -> None:
        try:
            for edit in job.edits:
                await self._apply(edit)
        except ObsoleteEdit:
            pass
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        if job.undo:
            self._failures.pop(job.name, None)
        if entry.item is job:  # Else a newer one is due.
            self._end(job)

    async def _apply(self, edit: Edit) -> None:
        """The version guards against a node that kube-scheduler selects meanwhile."""
        context, path = self._context, CLAIMS.path(edit.claim_key)
        for tries_left in reversed(range(CONFLICTS)):
            raw = await context.client.get(path)
            context.cache.accept(CLAIMS.kind, raw)
            if not (changes := edit.changes(read_claim(Fields(raw), context.claim_annotations))):
                return
            same = {key: raw["metadata"][key] for key in ("uid", "resourceVersion")}
            patch = {"metadata": {**same, "annotations": changes}}
            try:
                context.cache.accept(CLAIMS.kind, await context.client.merge_patch(path, patch))
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or not tries_left:
                    raise

    def _enqueue(self, job: _Job, priority: int) -> None:
        self._queue.record(job.name, job, priority, frozenset(), timed=False)
        self._queue.make_due(job.name, Cause.CHANGE)

    def _end(self, job: _Job) -> None:
        self._queue.forget(job.name)
        for edit in job.edits if job.undo else ():
            self._writing.discard(edit.claim_key)
            self._context.signals.emit((CLAIMS.kind, edit.claim_key))
