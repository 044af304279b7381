"""Allocates a pod's underlay paths when it is bound, and releases them when it goes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from weakref import WeakValueDictionary

import grpc
import structlog
from cachetools import TTLCache

from extender.engine.pacing import Backoff
from extender.kube.client import ApiError
from extender.kube.events import Notice
from extender.kube.fields import Fields
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.plugin import BindError
from extender.pods.pod import Pod, read_pod
from extender.pods.policies import finalizers
from extender.pods.policies.channels import Channels, describe
from extender.pods.policies.directory import Directory
from extender.pods.policies.ownership import Ownership, Proof, Record
from extender.pods.policies.questions import Path
from extender.pods.policies.wire import underlay_pb2, underlay_pb2_grpc

log = structlog.get_logger()

PLAN_LIFE = 900.0
"""Longer than kube-scheduler waits for volumes between filter and bind."""
RELEASE_BACKOFF = Backoff(first=0.5, last=30)
RELEASES_AT_ONCE = 16
"""For one namespace, whose own controller may hang."""
NO_CONTROLLER_LIMIT = 30.0
# After these, the path may have been allocated all the same.
_OUTCOME_UNKNOWN = {
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}


class ReleaseError(BindError):
    """A path is still allocated, and still recorded."""


@dataclass(slots=True)
class _Cleanup:
    pod: Pod
    since: float
    due: float
    failures: int = 0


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
        # One bind or clean-up at a time for each pod.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._ownership = Ownership(context, directory, has_offer)
        self._cleanups: dict[str, _Cleanup] = {}
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self.tasks: set[asyncio.Task[None]] = set()
        context.pods.subscribe(self._on_pod)

    def plan(self, pod: Pod, paths: Sequence[Mapping[str, Path]]) -> None:
        """For each offer that needs the underlay, the path by node."""
        if self._directory.underlay(pod.namespace):
            self._plans[pod.uid] = _Plan(self._directory.underlay_scope(pod.namespace), paths)

    @contextlib.asynccontextmanager
    async def binding(self, pod: Pod, node: str) -> AsyncIterator[None]:
        plan = self._plans.get(pod.uid)
        if plan is None and self._directory.underlay(pod.namespace) and self._has_offer(pod):
            raise BindError("it may need an underlay path, so it has to be filtered again")
        if not (plan and plan.paths) and not finalizers.recorded_paths(pod):
            yield
            return
        async with self._locks.setdefault(pod.uid, asyncio.Lock()):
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

    def tick(self) -> None:
        if not self._context.acting:
            return
        now = self._context.clock()
        for cleanup in self._cleanups.values():
            if cleanup.due <= now:
                cleanup.due = float("inf")
                task = asyncio.create_task(self._clean_up(cleanup))
                self.tasks.add(task)
                task.add_done_callback(self.tasks.discard)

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
        # Recorded first: a crash in between then costs a needless Release, not a leak.
        await self._mark(pod, [path_id], self._ownership.grant(pod, path_id, scope))
        patch = finalizers.recording_patch(pod, path_id)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)
        try:
            await stub.Allocate(underlay_pb2.AllocateRequest(id=path_id), timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() not in _OUTCOME_UNKNOWN:  # It may be another pod's, so no Release.
                await self._disown(pod, path_id)
                await self._erase(pod, finalizers.finalizer_for(path_id))
            raise BindError(
                f"cannot allocate underlay path {path_id}: {describe(error)}"
            ) from error
        self._ownership.uses(pod, path_id)
        log.info("allocated an underlay path", pod=pod.key, path=path_id)

    async def _undo(self, pod: Pod, node: str) -> None:
        # If this fails, the finalizers stay, and the clean-up that they cause tries again.
        with contextlib.suppress(ApiError, ReleaseError):
            current = await self._read(pod)
            if current and current.node != node:
                await self._release(current)

    async def _release(self, pod: Pod, *, abandon: bool = False) -> None:
        """`abandon` gives up on the paths that have no controller."""
        records = list(self._ownership.records(pod))
        proven = (each for each in records if each.proof is not Proof.NONE)
        lost = [each for each in proven if abandon and not self._directory.underlay_of(each.scope)]
        if lost:
            ids = ", ".join(each.path_id for each in lost)
            message = f"There is no underlay controller to release {ids}."
            self._warn(pod, "UnderlayPathAbandoned", message)
        for record in records:
            if record.proof is Proof.NONE:
                message = f"Path {record.path_id[:100]!r} is not this pod's, so it is not released."
                self._warn(pod, "UnderlayPathNotOwned", message)
            elif record not in lost and self._ownership.may_release(pod, record):
                await self._call_release(pod, record)
            await self._erase(pod, record.finalizer)
            # A pod that lives on could write the finalizer again, once the path is another's.
            if record.proof is not Proof.NONE and not pod.deleting:
                await self._disown(pod, record.path_id)

    async def _call_release(self, pod: Pod, record: Record) -> None:
        path_id, timeout = record.path_id, self._context.options.call_timeout
        try:
            request = underlay_pb2.ReleaseRequest(id=path_id)
            await self._stub(record.scope).Release(request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.NOT_FOUND:
                cause = f"cannot release underlay path {path_id}: {describe(error)}"
                raise ReleaseError(cause) from error
        log.info("released an underlay path", pod=pod.key, path=path_id)

    async def _disown(self, pod: Pod, path_id: str) -> None:
        self._ownership.revoke(pod, path_id)
        await self._mark(pod, [path_id], Proof.NONE)

    async def _mark(self, pod: Pod, path_ids: Sequence[str], proof: Proof) -> None:
        """So that the proof outlives this process."""
        reasons = dict.fromkeys(path_ids, proof.value)
        patch = finalizers.proof_patch(pod, reasons, allocated=proof is not Proof.NONE)
        try:
            await self._context.client.strategic_patch(f"{PODS.path(pod.key)}/status", patch)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:  # The permission is optional.
                raise
            log.warning("cannot record whose a path is", pod=pod.key, error=str(error))

    async def _erase(self, pod: Pod, finalizer: str) -> None:
        patch = finalizers.erasing_patch(pod, finalizer)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)

    async def _clean_up(self, cleanup: _Cleanup) -> None:
        pod = cleanup.pod
        try:
            slots = self._slots.setdefault(pod.namespace, asyncio.Semaphore(RELEASES_AT_ONCE))
            async with self._locks.setdefault(pod.uid, asyncio.Lock()), slots:
                current = await self._read(pod)
                if current and _is_done_with_paths(current):
                    waited = self._context.clock() - cleanup.since
                    await self._release(current, abandon=waited >= NO_CONTROLLER_LIMIT)
                elif current and (unmarked := self._ownership.unmarked(current)):
                    await self._mark(current, unmarked, Proof.NONE)
                    return
        except Exception as error:
            if not isinstance(error, ApiError | ReleaseError):
                self._context.faults.failed(PODS, pod.key, pod.uid, error)
            elif not cleanup.failures:
                self._warn(pod, "UnderlayReleaseFailed", f"Will try again: {error}")
            cleanup.due = self._context.clock() + RELEASE_BACKOFF.delay(cleanup.failures)
            cleanup.failures += 1
        else:
            # The pod's next event normally ends the clean-up before this.
            cleanup.due = self._context.clock() + RELEASE_BACKOFF.last

    def _warn(self, pod: Pod, reason: str, message: str) -> None:
        self._context.events.warn(Notice(PODS, pod.key, pod.uid, reason, message))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        self._ownership.on_pod(old, new)
        earlier = self._cleanups.pop(old.uid, None) if old else None
        if old and not (new and new.uid == old.uid):
            self._plans.pop(old.uid, None)
            earlier = None
        if not new or not finalizers.recorded_paths(new):
            return
        if _is_done_with_paths(new) or self._ownership.unmarked(new):
            now = self._context.clock()
            failing = earlier if earlier and earlier.failures else None
            self._cleanups[new.uid] = failing or _Cleanup(new, now, now)


def _is_done_with_paths(pod: Pod) -> bool:
    """An unbound pod has paths only during a bind, which holds its lock, or after a failed one."""
    return pod.deleting or not pod.node
