"""bind: a last check, then the Binding."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from http import HTTPStatus

import structlog

from extender.engine.decision import Decision
from extender.engine.nodes import Candidates
from extender.engine.signals import Topic
from extender.kube.client import ApiError
from extender.kube.faults import describe
from extender.kube.fields import Fields
from extender.kube.resources import PODS
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.pod import Pod, read_pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import BindError, PodPlugin

log = structlog.get_logger()

REFRESH_TIMEOUT = 2.0


def _require(bound_to: str, node: str) -> None:
    if bound_to != node:
        raise BindError(f"it is already bound to {bound_to}")


class Binder:
    def __init__(self, context: Context, plugins: Sequence[PodPlugin]) -> None:
        self._context = context
        self._plugins = plugins

    async def bind(self, key: str, uid: str, node: str) -> None:
        try:
            pod = self._context.pods.get(key)
            if not pod or pod.uid != uid or pod.node:
                pod = await self._current(key, uid)
            if pod.node:
                _require(pod.node, node)
                return
            if pod.problem:
                raise BindError(pod.problem)
            await self._check(pod, node)
            await self._bind(pod, node)
        except ApiError as error:
            raise BindError(str(error)) from error
        except BindError:
            raise
        except Exception as error:
            self._context.faults.failed(PODS, key, uid, error)
            raise BindError(f"the extender failed on this pod: {describe(error)}") from error
        log.info("bound", pod=key, node=node)

    async def _bind(self, pod: Pod, node: str) -> None:
        """Its peers, and pods that share its claims, may be judged before the watch shows this."""
        assumed = self._context.assumed
        assumed.assume(pod, Basis.BINDING, self._context.index.only([node]))
        try:
            async with AsyncExitStack() as stack:
                for plugin in self._plugins:
                    await stack.enter_async_context(plugin.binding(pod, node))
                _require(await self._create_binding(pod, node), node)
        except BaseException:
            assumed.forget(pod)
            raise

    async def _current(self, key: str, uid: str) -> Pod:
        pod = read_pod(Fields(await self._context.client.get(PODS.path(key))))
        if pod.uid != uid:
            raise BindError(f"UID {uid} is stale; the pod of that name now has UID {pod.uid}")
        return pod

    async def _check(self, pod: Pod, node: str) -> None:
        candidates = Candidates(self._context.index, [node])
        confirmed: set[Topic] = set()
        while True:
            results = [plugin.assess_binding(pod, node) for plugin in self._plugins]
            decision = Decision(candidates.mask(), results)
            refusal = next((failed.refusal for failed, _ in decision.failures()), None)
            # kube-scheduler has just seen this node work, so a refusal puts our cache in doubt.
            doubted = decision.depends_on if refusal else decision.unconfirmed
            if doubted <= confirmed:
                break
            await self._context.cache.refresh(doubted - confirmed, REFRESH_TIMEOUT)
            confirmed |= doubted
        if refusal:
            raise BindError(refusal.reason)

    async def _create_binding(self, pod: Pod, node: str) -> str:
        """Returns the pod's node, which an earlier Binding may have set."""
        namespace, _, name = pod.key.partition("/")
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"namespace": namespace, "name": name, "uid": pod.uid},
            "target": {"apiVersion": "v1", "kind": "Node", "name": node},
        }
        try:
            await self._context.client.create(f"{PODS.path(pod.key)}/binding", binding)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            if bound_to := (await self._current(pod.key, pod.uid)).node:
                return bound_to
            raise
        return node
