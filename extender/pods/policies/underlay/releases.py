"""Records each underlay path on its pod, and releases it when the pod goes or is not bound."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from weakref import WeakValueDictionary

import grpc
import structlog
from cachetools import TTLCache

from extender.engine.pacing import Backoff
from extender.kube.client import ApiError
from extender.kube.events import Notice
from extender.kube.fields import Fields
from extender.kube.indexes import namespace_of
from extender.kube.resources import PODS
from extender.pods.cluster.pod import Pod, read_pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import BindError
from extender.pods.policies.channels import Channels, describe
from extender.pods.policies.directory import Directory
from extender.pods.policies.underlay import finalizers
from extender.pods.policies.underlay.ownership import Ownership, Proof, Record
from extender.pods.policies.underlay.pending_releases import (
    CONFIG_MAP,
    PendingRelease,
    PendingReleases,
)
from extender.pods.policies.wire import underlay_pb2, underlay_pb2_grpc

log = structlog.get_logger()

RELEASE_BACKOFF = Backoff(first=0.5, last=30)
RELEASES_AT_ONCE = 16
"""For one namespace, whose own controller may hang."""
TERMINATING_LIMIT = 30.0
"""How long a deleted pod is kept for a release that fails, which then goes on without it."""
TAKEOVER_LIMIT = 600.0
"""How long a standby remembers a pod that vanished with a path, in case nobody was leading."""


class ReleaseError(BindError):
    """A path is still allocated, and still recorded."""


@dataclass(slots=True)
class _Job:
    """Background work that is retried until it succeeds."""

    work: Callable[[], Awaitable[None]]
    pod: str
    """The key of the pod that gets its Events, if any."""
    uid: str
    since: float = 0
    failures: int = 0
    running: bool = False


class Releases:
    def __init__(self, context: Context, directory: Directory, channels: Channels) -> None:
        self._context = context
        self.directory = directory
        self._channels = channels
        self.timeout = context.options.call_timeout
        self._locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
        self.ownership = Ownership(context, directory)
        self._pending = PendingReleases(context.client)
        self._seen_on_standby: TTLCache[PendingRelease, None] = TTLCache(
            10_000, TAKEOVER_LIMIT, context.clock
        )
        self._jobs: dict[str, _Job] = {}
        """By a pod's UID, a pending release's key, or the ConfigMap's."""
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.tasks: set[asyncio.Task[None]] = set()
        context.pods.subscribe(self._on_pod)
        directory.listeners.append(self._load_if_owed)
        context.gauge(
            "extender_underlay_releases_pending",
            "Underlay paths whose pod is gone, and whose controller has yet to release them.",
            lambda: len(self._pending) if context.acting else 0,
        )

    def start(self) -> None:
        """We lead, for the first time or again."""
        self._pending.forget_saved()
        for release in list(self._seen_on_standby):  # At worst, a Release is repeated.
            self._postpone(release)
        self._seen_on_standby.clear()
        self._jobs[CONFIG_MAP] = _Job(self._load_pending, "", "")
        for name in self._jobs:
            self._schedule(name, 0)

    def unproven_paths(self, pod: Pod) -> list[str]:
        """The ids in its finalizers that will not be released."""
        return [each.path_id for each in self.ownership.records(pod) if each.is_unproven]

    def _schedule(self, name: str, seconds: float) -> None:
        self._context.deadlines.after(("underlay", name), seconds, partial(self._begin, name))

    def _begin(self, name: str) -> None:
        job = self._jobs.get(name)
        if not job or job.running or not self._context.acting:
            return
        # Where the underlay is not in use, the saved releases are not even read.
        if name == CONFIG_MAP and not (self.directory.has_any_underlay() or len(self._pending)):
            return
        job.running = True
        task = asyncio.create_task(self._attempt(name, job))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def lock(self, *subject: str) -> asyncio.Lock:
        """By a pod's UID, for its bind or clean-up; or by scope and id, for a call about a path."""
        return self._locks.setdefault(subject, asyncio.Lock())

    def stub(self, scope: str) -> underlay_pb2_grpc.UnderlayControllerStub:
        if address := self.directory.underlay_of(scope):
            return underlay_pb2_grpc.UnderlayControllerStub(self._channels.to(address))
        raise ReleaseError("there is no underlay controller")

    async def read(self, pod: Pod) -> Pod | None:
        """From the API server: acting on a stale copy could release a path that is in use."""
        try:
            current = read_pod(Fields(await self._context.client.get(PODS.path(pod.key))))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return current if current.uid == pod.uid else None

    async def release(self, pod: Pod, *, may_postpone: bool = False) -> None:
        """Release the pod's paths, and remove their conditions' proof and their finalizers."""
        for record in self.ownership.records(pod):
            if record.is_unproven:
                message = (
                    f"The extender did not allocate path {record.path_id[:100]!r} for this pod, "
                    "so it is not released."
                )
                self._warn(pod.key, pod.uid, "UnderlayPathNotOwned", message)
            elif record.proof is not Proof.NONE:
                await self._release_path(pod, record, may_postpone=may_postpone)
            with _unless_gone():
                # Or the pod could have it released again, once it is another's.
                if record.proof is not Proof.NONE or record.condition_says_allocated:
                    await self.mark(pod, record.path_id, Proof.NONE)
                for finalizer in record.finalizers:
                    patch = finalizers.erasing_patch(pod, finalizer)
                    await self._context.client.strategic_patch(PODS.path(pod.key), patch)

    async def _release_path(self, pod: Pod, record: Record, *, may_postpone: bool) -> None:
        release = PendingRelease(pod.key, pod.uid, record.path_id, record.scope)
        try:
            async with self.lock(record.scope, record.path_id):
                if not self.ownership.is_shared(pod, record):
                    await self.call_release(release)
                self.revoke(pod, record.path_id, record.scope)
        except ReleaseError as error:
            if not may_postpone:
                raise
            if self._postpone(release):
                await self._save(release, error)
            self.ownership.revoke(pod.uid, record.path_id)

    async def call_release(self, release: PendingRelease) -> None:
        try:
            request = underlay_pb2.ReleaseRequest(id=release.path)
            await self.stub(release.scope).Release(request, timeout=self.timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                cause = f"cannot release underlay path {release.path}: {describe(error)}"
                raise ReleaseError(cause) from error
        log.info("released an underlay path", pod=release.pod, path=release.path)

    def revoke(self, pod: Pod, path_id: str, scope: str) -> None:
        """No Release is owed for this pod, even if it has vanished meanwhile."""
        self.ownership.revoke(pod.uid, path_id)
        self._pending.discard(PendingRelease(pod.key, pod.uid, path_id, scope))

    async def add_finalizer(self, pod: Pod, path_id: str) -> None:
        patch = finalizers.recording_patch(pod, path_id)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)

    async def mark(self, pod: Pod, path_id: str, proof: Proof) -> None:
        """So that the proof outlives this process."""
        patch = finalizers.proof_patch(pod, path_id, proof.value, allocated=proof is not Proof.NONE)
        await self._context.client.strategic_patch(f"{PODS.path(pod.key)}/status", patch)

    def _postpone(self, release: PendingRelease) -> bool:
        """Take the release over from its pod. Returns False if there is no room to remember it."""
        if self._pending.add(release):
            self._schedule_release(release)
            self._load_if_owed()
            return True
        message = (
            "Too many paths wait for tenants' own controllers, "
            f"so {release.path[:100]!r} is not released."
        )
        self._warn(release.pod, release.uid, "UnderlayPathAbandoned", message)
        return False

    async def _save(self, release: PendingRelease, cause: ReleaseError) -> None:
        message = f"Path {release.path[:100]!r} will be released when its controller answers"
        if refusal := await self._pending.save(release):
            message += f", unless the extender restarts first: {refusal}"
        self._warn(release.pod, release.uid, "UnderlayReleasePostponed", f"{message}. Now: {cause}")

    def _schedule_release(self, release: PendingRelease) -> None:
        if release.key not in self._jobs:
            work = partial(self._release_pending, release)
            self._jobs[release.key] = _Job(work, release.pod, release.uid)
            self._schedule(release.key, 0)

    async def _release_pending(self, release: PendingRelease) -> None:
        try:
            async with self.lock(release.scope, release.path):
                # If a pod has been given the path since, it is released with that pod.
                in_use = self.ownership.is_in_use(release.path, release.scope)
                if release in self._pending and not in_use:
                    await self.call_release(release)
                self._pending.discard(release)
                self.ownership.revoke(release.uid, release.path)  # Its pod may still be going.
        except ReleaseError as error:
            await self._save(release, error)
            raise
        await self._pending.unsave(release)

    def _load_if_owed(self) -> None:
        if (job := self._jobs.get(CONFIG_MAP)) and not job.failures:
            self._schedule(CONFIG_MAP, 0)

    async def _load_pending(self) -> None:
        for release in await self._pending.load():
            self._schedule_release(release)

    async def _clean_up(self, pod: Pod, since: float) -> None:
        async with self.lock(pod.uid):
            current = await self.read(pod)
            if current and self._is_done_with_paths(current):
                overdue = self._context.clock() - since >= TERMINATING_LIMIT
                await self.release(current, may_postpone=overdue and current.deleting)

    async def _attempt(self, name: str, job: _Job) -> None:
        namespace = namespace_of(job.pod)
        try:
            async with self._slots.setdefault(namespace, asyncio.Semaphore(RELEASES_AT_ONCE)):
                await job.work()
        except Exception as error:
            if not isinstance(error, ApiError | ReleaseError):
                self._context.faults.failed(PODS, job.pod, job.uid, error)
            elif not job.pod:
                log.warning("cannot read the pending underlay releases", error=str(error))
            elif not job.failures:
                self._warn(job.pod, job.uid, "UnderlayReleaseFailed", f"Will try again: {error}")
            job.running = False
            if self._jobs.get(name) is job:
                self._schedule(name, RELEASE_BACKOFF.delay(job.failures))
            job.failures += 1
        else:
            if self._jobs.get(name) is job:
                del self._jobs[name]

    def _warn(self, key: str, uid: str, reason: str, message: str) -> None:
        self._context.events.warn(Notice(PODS, key, uid, reason, message))

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if key in self._context.pods.unreadable:  # It is not gone, and may still use its paths.
            return
        if old and not new:
            self._jobs.pop(old.uid, None)
            for record in self.ownership.forget(old):  # Someone has removed the finalizers.
                release = PendingRelease(key, old.uid, record.path_id, record.scope)
                if self._context.acting:
                    self._postpone(release)
                else:
                    self._seen_on_standby[release] = None
        if not new:
            return
        if self.ownership.observe(new) and self._is_done_with_paths(new):
            now, earlier = self._context.clock(), self._jobs.get(new.uid)
            # One that is waiting to retry keeps its backoff. One in flight may have read too early.
            if not (earlier and earlier.failures and not earlier.running):
                since, failures = (earlier.since, earlier.failures) if earlier else (now, 0)
                work = partial(self._clean_up, new, since)
                self._jobs[new.uid] = _Job(work, key, new.uid, since, failures)
                self._schedule(new.uid, 0)
        else:
            self._jobs.pop(new.uid, None)

    def _is_done_with_paths(self, pod: Pod) -> bool:
        """An unbound pod has paths only during a bind, which holds its lock, or after a failed one.

        Another scheduler's bind takes no lock of ours, so its unbound pods are left alone.
        """
        ours = self._context.is_ours(pod)
        return pod.deleting or (ours and not pod.node)


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """For writes to a pod that may have been deleted meanwhile."""
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
