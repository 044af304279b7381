"""Allocates a pod's underlay paths when it is bound, and releases them when it goes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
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
from extender.pods.policies.questions import Path
from extender.pods.policies.wire import underlay_pb2, underlay_pb2_grpc

log = structlog.get_logger()

PLAN_LIFE = 900.0
"""Longer than kube-scheduler waits for volumes between filter and bind."""
RELEASE_BACKOFF = Backoff(first=0.5, last=30)
RELEASES_AT_ONCE = 16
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


class Underlay:
    def __init__(self, context: Context, directory: Directory, channels: Channels) -> None:
        self._context = context
        self._directory = directory
        self._channels = channels
        self._plans: TTLCache[str, Sequence[Mapping[str, Path]]] = TTLCache(
            100_000, PLAN_LIFE, context.clock
        )
        # One bind or clean-up at a time for each pod.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._users: dict[str, set[str]] = {}
        """By path id: the UIDs of the bound pods that have it and are not being deleted."""
        self._cleanups: dict[str, _Cleanup] = {}
        self._slots = asyncio.Semaphore(RELEASES_AT_ONCE)
        self.tasks: set[asyncio.Task[None]] = set()
        context.pods.subscribe(self._on_pod)

    def plan(self, pod: Pod, paths: Sequence[Mapping[str, Path]]) -> None:
        """For each offer that needs the underlay, the path by node."""
        if self._directory.underlay(pod.namespace):
            self._plans[pod.uid] = paths

    @contextlib.asynccontextmanager
    async def binding(self, pod: Pod, node: str, has_offer: bool) -> AsyncIterator[None]:
        plan = self._plans.get(pod.uid)
        if plan is None and has_offer and self._directory.underlay(pod.namespace):
            raise BindError("it may need an underlay path, so it has to be filtered again")
        if not plan and not finalizers.recorded_paths(pod):
            yield
            return
        async with self._locks.setdefault(pod.uid, asyncio.Lock()):
            current = await self._read(pod)
            if not current or current.node:  # The Binding's reply tells how this ends.
                yield
                return
            await self._release(current)  # Whatever an interrupted bind left.
            try:
                for path_id in dict.fromkeys(self._path(paths, node) for paths in plan or ()):
                    await self._allocate(pod, path_id)
                yield
            except (BindError, ApiError):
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

    def _stub(self, pod: Pod) -> underlay_pb2_grpc.UnderlayControllerStub:
        if address := self._directory.underlay(pod.namespace):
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

    async def _allocate(self, pod: Pod, path_id: str) -> None:
        stub, timeout = self._stub(pod), self._context.options.call_timeout
        # Recorded first: a crash in between then costs a needless Release, not a leak.
        patch = finalizers.recording_patch(pod, path_id)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)
        try:
            await stub.Allocate(underlay_pb2.AllocateRequest(id=path_id), timeout=timeout)
        except grpc.aio.AioRpcError as error:
            if error.code() not in _OUTCOME_UNKNOWN:  # It may be another pod's, so no Release.
                await self._erase(pod, finalizers.finalizer_for(path_id))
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

    async def _release(self, pod: Pod) -> None:
        for finalizer, path_id in finalizers.recorded_paths(pod).items():
            if path_id and self._users.get(path_id, set()) <= {pod.uid}:
                request = underlay_pb2.ReleaseRequest(id=path_id)
                try:
                    await self._stub(pod).Release(
                        request, timeout=self._context.options.call_timeout
                    )
                except grpc.aio.AioRpcError as error:
                    if error.code() is not grpc.StatusCode.NOT_FOUND:
                        cause = f"cannot release underlay path {path_id}: {describe(error)}"
                        raise ReleaseError(cause) from error
                log.info("released an underlay path", pod=pod.key, path=path_id)
            await self._erase(pod, finalizer)

    async def _erase(self, pod: Pod, *names: str) -> None:
        patch = finalizers.erasing_patch(pod, names)
        await self._context.client.strategic_patch(PODS.path(pod.key), patch)

    async def _clean_up(self, cleanup: _Cleanup) -> None:
        pod = cleanup.pod
        try:
            async with self._locks.setdefault(pod.uid, asyncio.Lock()), self._slots:
                current = await self._read(pod)
                if current and _is_done_with_paths(current):
                    await self._release_or_abandon(current, cleanup.since)
        except (ApiError, ReleaseError) as error:
            if not cleanup.failures:
                self._warn(pod, "UnderlayReleaseFailed", f"Will try again: {error}")
            cleanup.due = self._context.clock() + RELEASE_BACKOFF.delay(cleanup.failures)
            cleanup.failures += 1
        else:
            # The pod's next event normally ends the clean-up before this.
            cleanup.due = self._context.clock() + RELEASE_BACKOFF.last

    async def _release_or_abandon(self, pod: Pod, since: float) -> None:
        waited = self._context.clock() - since
        if self._directory.underlay(pod.namespace) or waited < NO_CONTROLLER_LIMIT:
            await self._release(pod)
        elif paths := finalizers.recorded_paths(pod):
            message = f"There is no underlay controller to release {', '.join(paths.values())}."
            self._warn(pod, "UnderlayPathAbandoned", message)
            await self._erase(pod, *paths)

    def _warn(self, pod: Pod, reason: str, message: str) -> None:
        self._context.events.warn(Notice(PODS, pod.key, pod.uid, reason, message))

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old:
            for path_id in finalizers.recorded_paths(old).values():
                self._users.get(path_id, set()).discard(old.uid)
                if not self._users.get(path_id):
                    self._users.pop(path_id, None)
            earlier = self._cleanups.pop(old.uid, None)
            if not (new and new.uid == old.uid):
                self._plans.pop(old.uid, None)
        if not new or not (paths := finalizers.recorded_paths(new)):
            return
        if not _is_done_with_paths(new):
            for path_id in paths.values():
                self._users.setdefault(path_id, set()).add(new.uid)
        elif old and earlier and earlier.failures and old.uid == new.uid:
            self._cleanups[new.uid] = earlier
        else:
            self._cleanups[new.uid] = _Cleanup(new, self._context.clock(), self._context.clock())


def _is_done_with_paths(pod: Pod) -> bool:
    """An unbound pod has paths only during a bind, which holds its lock, or after a failed one."""
    return pod.deleting or not pod.node
