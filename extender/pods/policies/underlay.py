"""Allocates a pod's underlay paths at bind, has them mitigated, and releases them when it goes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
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
from extender.pods.policies import finalizers
from extender.pods.policies.channels import Channels, describe
from extender.pods.policies.directory import Directory
from extender.pods.policies.ownership import Ownership, Proof, Record
from extender.pods.policies.pending_releases import CONFIG_MAP, PendingRelease, PendingReleases
from extender.pods.policies.questions import Path
from extender.pods.policies.wire import underlay_pb2, underlay_pb2_grpc

log = structlog.get_logger()

PLAN_LIFE = 900.0
"""Longer than kube-scheduler waits for volumes between filter and bind."""
RELEASE_BACKOFF = Backoff(first=0.5, last=30)
RELEASES_AT_ONCE = 16
"""For one namespace, whose own controller may hang."""
TERMINATING_LIMIT = 30.0
"""How long a deleted pod is kept for a release that fails, which then goes on without it."""
TAKEOVER_LIMIT = 600.0
"""How long a standby remembers a pod that vanished with a path, in case nobody was leading."""
MOST_PATHS = 128
"""Of one pod. Beyond it no mitigation is asked for, since each can add a finalizer."""
# After these, the path may have been allocated all the same.
_OUTCOME_UNKNOWN = {
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}


class ReleaseError(BindError):
    """A path is still allocated, and still recorded."""


class MitigationError(Exception):
    """The underlay has done nothing about a violation."""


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


@dataclass(frozen=True, slots=True)
class _Plan:
    scope: str
    """Of the controller that offered them. Another must never be asked for its ids."""
    paths: Sequence[Mapping[str, Path]]


class Underlay:
    def __init__(
        self,
        context: Context,
        directory: Directory,
        channels: Channels,
        has_offer: Callable[[Pod], bool],
    ) -> None:
        self._has_offer = has_offer
        self._context = context
        self._directory = directory
        self._channels = channels
        self._plans: TTLCache[str, _Plan] = TTLCache(100_000, PLAN_LIFE, context.clock)
        self._locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
        self._ownership = Ownership(context, directory)
        self._pending = PendingReleases(context.client)
        self._seen_on_standby: TTLCache[PendingRelease, None] = TTLCache(
            10_000, TAKEOVER_LIMIT, context.clock
        )
        self._jobs: dict[str, _Job] = {}
        """By a pod's UID, a pending release's key, or the ConfigMap's."""
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.tasks: set[asyncio.Task[None]] = set()
        context.pods.subscribe(self._on_pod)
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
        return [each.path_id for each in self._ownership.records(pod) if each.is_unproven]

    def plan(self, pod: Pod, paths: Sequence[Mapping[str, Path]]) -> None:
        """For each offer that needs the underlay, the path by node."""
        if self._directory.underlay(pod.namespace):
            self._plans[pod.uid] = _Plan(self._directory.underlay_scope(pod.namespace), paths)

    @contextlib.asynccontextmanager
    async def binding(self, pod: Pod, node: str) -> AsyncIterator[None]:
        plan = self._plans.get(pod.uid)
        if plan is None and self._directory.underlay(pod.namespace) and self._has_offer(pod):
            raise BindError("it may need an underlay path, so it has to be filtered again")
        if not (plan and plan.paths) and not self._ownership.records(pod):
            yield
            return
        async with self._lock(pod.uid):
            current = await self._read(pod)
            if not current or current.node:  # The Binding's reply tells how this ends.
                yield
                return
            await self._release(current)  # Whatever an interrupted bind left.
            try:
                if plan:
                    for path_id in dict.fromkeys(self._path(each, node) for each in plan.paths):
                        await self._allocate(pod, path_id, plan.scope)
                yield
            except Exception:
                await self._undo(pod, node)
                raise

    async def mitigate(self, pod: Pod, peer_node: str, peer: Pod | None, rules: int) -> None:
        """Have the way to a peer repaired. The path in the reply is released with the pod.

        Raises MitigationError and ApiError.
        """
        scope = self._directory.underlay_scope(pod.namespace)
        own = self._owned_paths(pod, scope)
        if len(own) >= MOST_PATHS:
            raise MitigationError(f"the pod has {MOST_PATHS} paths already")
        request = underlay_pb2.MitigateRequest(
            id=own or (self._owned_paths(peer, scope) if peer else []),
            src={"name": pod.node},
            peer={"name": peer_node},
            rules=[underlay_pb2.PolicyRule() for _ in range(rules)],
        )
        try:
            timeout = self._context.options.call_timeout
            reply = await self._stub(scope).Mitigate(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            raise MitigationError(describe(error)) from error
        if reply is None:  # How grpc.aio reports it.
            raise MitigationError("its reply cannot be decoded")
        if not reply.id or reply.id in own:
            return
        try:
            patch = finalizers.recording_patch(pod, reply.id)
            await self._context.client.strategic_patch(PODS.path(pod.key), patch)
            await self._mark(pod, reply.id, self._ownership.grant(pod, reply.id, scope))
        except ApiError:
            self._revoke(pod, reply.id, scope)
            if not self._ownership.is_in_use(reply.id, scope):  # Or nobody would release it.
                with contextlib.suppress(ReleaseError):
                    await self._call_release(PendingRelease(pod.key, pod.uid, reply.id, scope))
            raise

    def _owned_paths(self, pod: Pod, scope: str) -> list[str]:
        records = self._ownership.records(pod)
        return [r.path_id for r in records if r.proof is not Proof.NONE and r.scope == scope]

    def _schedule(self, name: str, seconds: float) -> None:
        self._context.deadlines.after(("underlay", name), seconds, partial(self._begin, name))

    def _begin(self, name: str) -> None:
        job = self._jobs.get(name)
        if not job or job.running or not self._context.acting:
            return
        # Where the underlay is not in use, the saved releases are not even read.
        if name == CONFIG_MAP and not (self._directory.has_any_underlay() or len(self._pending)):
            self._schedule(name, RELEASE_BACKOFF.first)
            return
        job.running = True
        task = asyncio.create_task(self._attempt(name, job))
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def _lock(self, *subject: str) -> asyncio.Lock:
        """By a pod's UID, for its bind or clean-up; or by scope and id, for a call about a path."""
        return self._locks.setdefault(subject, asyncio.Lock())

    def _path(self, paths: Mapping[str, Path], node: str) -> str:
        path = paths.get(node)
        if not path or path.expires <= self._context.unix_time():
            raise BindError("the underlay has no unexpired path for that node")
        return path.id

    def _stub(self, scope: str) -> underlay_pb2_grpc.UnderlayControllerStub:
        if address := self._directory.underlay_of(scope):
            return underlay_pb2_grpc.UnderlayControllerStub(self._channels.to(address))
        raise ReleaseError("there is no underlay controller")

    async def _read(self, pod: Pod) -> Pod | None:
        """From the API server: acting on a stale copy could release a path that is in use."""
        try:
            current = read_pod(Fields(await self._context.client.get(PODS.path(pod.key))))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return current if current.uid == pod.uid else None

    async def _allocate(self, pod: Pod, path_id: str, scope: str) -> None:
        stub, timeout = self._stub(scope), self._context.options.call_timeout
        # A tenant can make this write fail, so it comes before there is any proof.
        patch = finalizers.recording_patch(pod, path_id)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)
        async with self._lock(scope, path_id):
            try:
                # Recorded first: a crash in between then costs a needless Release, not a leak.
                await self._mark(pod, path_id, self._ownership.grant(pod, path_id, scope))
            except BaseException:
                self._revoke(pod, path_id, scope)
                raise
            try:
                await stub.Allocate(underlay_pb2.AllocateRequest(id=path_id), timeout=timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _OUTCOME_UNKNOWN:  # It may be another pod's, so no Release.
                    self._revoke(pod, path_id, scope)
                raise BindError(
                    f"cannot allocate underlay path {path_id}: {describe(error)}"
                ) from error
        log.info("allocated an underlay path", pod=pod.key, path=path_id)

    async def _undo(self, pod: Pod, node: str) -> None:
        # If this fails, the finalizers stay, and the clean-up that they cause tries again.
        with contextlib.suppress(ApiError, ReleaseError):
            current = await self._read(pod)
            if current and current.node != node:
                await self._release(current)

    async def _release(self, pod: Pod, *, may_postpone: bool = False) -> None:
        """Release the pod's paths, and remove their conditions' proof and their finalizers."""
        for record in self._ownership.records(pod):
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
                    await self._mark(pod, record.path_id, Proof.NONE)
                for finalizer in record.finalizers:
                    patch = finalizers.erasing_patch(pod, finalizer)
                    await self._context.client.strategic_patch(PODS.path(pod.key), patch)

    async def _release_path(self, pod: Pod, record: Record, *, may_postpone: bool) -> None:
        release = PendingRelease(pod.key, pod.uid, record.path_id, record.scope)
        try:
            async with self._lock(record.scope, record.path_id):
                if not self._ownership.is_shared(pod, record):
                    await self._call_release(release)
                self._revoke(pod, record.path_id, record.scope)
        except ReleaseError as error:
            if not may_postpone:
                raise
            if self._postpone(release):
                await self._save(release, error)
            self._ownership.revoke(pod.uid, record.path_id)

    async def _call_release(self, release: PendingRelease) -> None:
        try:
            request = underlay_pb2.ReleaseRequest(id=release.path)
            timeout = self._context.options.call_timeout
            await self._stub(release.scope).Release(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                cause = f"cannot release underlay path {release.path}: {describe(error)}"
                raise ReleaseError(cause) from error
        log.info("released an underlay path", pod=release.pod, path=release.path)

    def _revoke(self, pod: Pod, path_id: str, scope: str) -> None:
        """No Release is owed for this pod, even if it has vanished meanwhile."""
        self._ownership.revoke(pod.uid, path_id)
        self._pending.discard(PendingRelease(pod.key, pod.uid, path_id, scope))

    async def _mark(self, pod: Pod, path_id: str, proof: Proof) -> None:
        """So that the proof outlives this process."""
        patch = finalizers.proof_patch(pod, path_id, proof.value, allocated=proof is not Proof.NONE)
        await self._context.client.strategic_patch(f"{PODS.path(pod.key)}/status", patch)

    def _postpone(self, release: PendingRelease) -> bool:
        """Take the release over from its pod. Returns False if there is no room to remember it."""
        if self._pending.add(release):
            self._schedule_release(release)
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
            async with self._lock(release.scope, release.path):
                # If a pod has been given the path since, it is released with that pod.
                in_use = self._ownership.is_in_use(release.path, release.scope)
                if release in self._pending and not in_use:
                    await self._call_release(release)
                self._pending.discard(release)
                self._ownership.revoke(release.uid, release.path)  # Its pod may still be going.
        except ReleaseError as error:
            await self._save(release, error)
            raise
        await self._pending.unsave(release)

    async def _load_pending(self) -> None:
        for release in await self._pending.load():
            self._schedule_release(release)

    async def _clean_up(self, pod: Pod, since: float) -> None:
        async with self._lock(pod.uid):
            current = await self._read(pod)
            if current and self._is_done_with_paths(current):
                overdue = self._context.clock() - since >= TERMINATING_LIMIT
                await self._release(current, may_postpone=overdue and current.deleting)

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
            self._plans.pop(old.uid, None)
            self._jobs.pop(old.uid, None)
            for record in self._ownership.forget(old):  # Someone has removed the finalizers.
                release = PendingRelease(key, old.uid, record.path_id, record.scope)
                if self._context.acting:
                    self._postpone(release)
                else:
                    self._seen_on_standby[release] = None
        if not new:
            return
        if self._ownership.observe(new) and self._is_done_with_paths(new):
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
