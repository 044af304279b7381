"""Constraint policies, applied to one pod."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from cachetools import TTLCache

from extender.engine.nodes import Mask
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked, Rule
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import PodPlugin
from extender.pods.policies.calls import Caller
from extender.pods.policies.channels import Channels
from extender.pods.policies.compliance import Compliance, Report
from extender.pods.policies.constraints import ANNOTATION, POLICY, Constraints
from extender.pods.policies.directory import Directory
from extender.pods.policies.evaluations import Evaluator
from extender.pods.policies.monitor import Monitor
from extender.pods.policies.peers import PeerTracker
from extender.pods.policies.result import PEER, PROVIDER, UNDERLAY, CostSources, PolicyResult
from extender.pods.policies.topology import Topology
from extender.pods.policies.underlay.allocation import Allocation
from extender.pods.policies.underlay.releases import Releases

TURNBUCKLE_PROFILE = "constraint-policy-scheduler"
TRIES_FOR_AN_OFFER = 3


NO_OFFER: Rule[Any] = Rule(
    "no-offer",
    requires="With `retryOnNoOffers`, an offer selects the pod or its retries have run out",
    waits_for="an offer",
    remedy="create one, or let the retries run out",
)


class PolicyPlugin(PodPlugin):
    rules = (ANNOTATION, POLICY, PEER, PROVIDER, UNDERLAY, NO_OFFER)

    def __init__(self, context: Context, tries: Callable[[Pod], int]) -> None:
        """`tries` counts a pod's timed retries."""
        self._context = context
        self._tries = tries
        self._constraints = Constraints(context)
        self._channels = Channels(context.clock, context.options.call_timeout)
        directory = Directory(context)
        self.releases = Releases(context, directory, self._channels)
        self.cost_sources = CostSources(
            context=context,
            peers=PeerTracker(context),
            topology=Topology(context),
            directory=directory,
            caller=Caller(context, self._channels),
            underlay=Allocation(context, directory, self.releases, self._has_offer),
        )
        peers = self.cost_sources.peers
        self._compliance = Compliance(context, self._constraints, peers, directory)
        self._evaluator = Evaluator(context, self._channels)
        self._monitor = Monitor(context, self._compliance, self._evaluator)
        # The count of tries goes when a pod passes filter, and it must not wait a second time.
        self._done_waiting: TTLCache[str, None] = TTLCache(100_000, 3600, context.clock)

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        if not (self._constraints.may_apply(pod) or self._waits_for_an_offer(pod)):
            return None
        result = PolicyResult(pod, offered, self.cost_sources)
        work = self._context.work_for(pod, result)
        try:
            constraints = self._constraints.of(pod, work)
            if not constraints and self._waits_for_an_offer(pod):
                result.retry_on_timer = True
                why = "node(s) refused: waiting for a ConstraintPolicyOffer (retryOnNoOffers)"
                raise Blocked(NO_OFFER.refusal(why))
            for constraint in constraints:
                result.add(constraint, work)
        except Blocked as blocked:
            return blocked.apply_to(result, self._context.index)
        return result if constraints else None

    def filtered(self, pod: Pod, passed: Sequence[str], *, parked: bool) -> None:
        if passed and self._context.options.wait_for_offers:
            self._done_waiting[pod.uid] = None

    def binding(self, pod: Pod, node: str) -> AbstractAsyncContextManager[None]:
        return self.cost_sources.underlay.binding(pod, node)

    async def judge_running(self, namespace: str) -> Report:
        """For a command: the running pods of one namespace, or of all, with every answer."""
        report = Report()
        for each in [namespace] if namespace else self._compliance.namespaces():
            for _ in self._compliance.survey(each, report):
                pass
        await self._evaluator.complete(report)
        return report

    def start(self) -> None:
        self.releases.start()
        self._monitor.start()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._channels.run())
                tasks.create_task(self._monitor.run())
        finally:
            await self.close()

    async def close(self) -> None:
        tasks = self.cost_sources.caller.tasks | self.releases.tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._channels.close()

    def _has_offer(self, pod: Pod) -> bool:
        try:
            work = self._context.work_for(pod)
            return self._constraints.has_offer(pod, work)
        except Blocked:  # There are too many to tell.
            return True

    def _waits_for_an_offer(self, pod: Pod) -> bool:
        options = self._context.options
        return (
            options.wait_for_offers
            and pod.scheduler == TURNBUCKLE_PROFILE
            and pod.uid not in self._done_waiting
            and self._tries(pod) < (options.backoff.tries or TRIES_FOR_AN_OFFER)
        )
