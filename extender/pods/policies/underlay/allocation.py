"""Allocates the underlay paths that a pod was passed for, just before it is bound."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass

import grpc
import structlog
from cachetools import TTLCache

from extender.kube.client import ApiError
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import BindError
from extender.pods.policies.channels import describe
from extender.pods.policies.directory import Directory
from extender.pods.policies.questions import Path
from extender.pods.policies.underlay.releases import ReleaseError, Releases
from extender.pods.policies.wire import underlay_pb2

log = structlog.get_logger()

PLAN_LIFE = 900.0
"""Longer than kube-scheduler waits for volumes between filter and bind."""
# After these, the path may have been allocated all the same.
_OUTCOME_UNKNOWN = {
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}


@dataclass(frozen=True, slots=True)
class _Plan:
    scope: str
    """Of the controller that offered them. Another must never be asked for its ids."""
    paths: Sequence[Mapping[str, Path]]


class Allocation:
    def __init__(
        self,
        context: Context,
        directory: Directory,
        releases: Releases,
        has_offer: Callable[[Pod], bool],
    ) -> None:
        self._context = context
        self._directory = directory
        self._releases = releases
        self._ownership = releases.ownership
        self._has_offer = has_offer
        self._plans: TTLCache[str, _Plan] = TTLCache(100_000, PLAN_LIFE, context.clock)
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
        if not (plan and plan.paths) and not self._ownership.records(pod):
            yield
            return
        async with self._releases.lock(pod.uid):
            current = await self._releases.read(pod)
            if not current or current.node:  # The Binding's reply tells how this ends.
                yield
                return
            await self._releases.release(current)  # Whatever an interrupted bind left.
            try:
                if plan:
                    for path_id in dict.fromkeys(self._path(each, node) for each in plan.paths):
                        await self._allocate(pod, path_id, plan.scope)
                yield
            except Exception:
                await self._undo(pod, node)
                raise

    def _path(self, paths: Mapping[str, Path], node: str) -> str:
        path = paths.get(node)
        if not path or path.expires <= self._context.unix_time():
            raise BindError("the underlay has no unexpired path for that node")
        return path.id

    async def _allocate(self, pod: Pod, path_id: str, scope: str) -> None:
        stub, timeout = self._releases.stub(scope), self._releases.timeout
        # A tenant can make this write fail, so it comes before there is any proof.
        await self._releases.add_finalizer(pod, path_id)
        async with self._releases.lock(scope, path_id):
            try:
                # Recorded first: a crash in between then costs a needless Release, not a leak.
                await self._releases.mark(pod, path_id, self._ownership.grant(pod, path_id, scope))
            except BaseException:
                self._releases.revoke(pod, path_id, scope)
                raise
            try:
                await stub.Allocate(underlay_pb2.AllocateRequest(id=path_id), timeout=timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() not in _OUTCOME_UNKNOWN:  # It may be another pod's, so no Release.
                    self._releases.revoke(pod, path_id, scope)
                raise BindError(
                    f"cannot allocate underlay path {path_id}: {describe(error)}"
                ) from error
        log.info("allocated an underlay path", pod=pod.key, path=path_id)

    async def _undo(self, pod: Pod, node: str) -> None:
        # If this fails, the finalizers stay, and the clean-up that they cause tries again.
        with contextlib.suppress(ApiError, ReleaseError):
            current = await self._releases.read(pod)
            if current and current.node != node:
                await self._releases.release(current)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not new:
            self._plans.pop(old.uid, None)
