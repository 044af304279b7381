"""Constraint policies, applied to one pod."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from cachetools import TTLCache

from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment
from extender.pods.context import Context
from extender.pods.deferred import WorkLimit
from extender.pods.plugin import Blocked, PodPlugin
from extender.pods.pod import Pod
from extender.pods.policies.assessment import PEER, PROVIDER, UNDERLAY, PolicyAssessment, Pricers
from extender.pods.policies.calls import Caller
from extender.pods.policies.channels import Channels
from extender.pods.policies.constraints import ANNOTATION, POLICY, Constraints
from extender.pods.policies.directory import Directory
from extender.pods.policies.peers import PeerTracker
from extender.pods.policies.topology import Topology
from extender.pods.policies.underlay import Underlay
from extender.pods.rules import Rule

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
        self.pricers = Pricers(
            context=context,
            peers=PeerTracker(context),
            topology=Topology(context),
            directory=directory,
            caller=Caller(context, self._channels),
            underlay=Underlay(context, directory, self._channels, self._has_offer),
        )
        # The count of tries goes when a pod passes filter, and it must not wait a second time.
        self._done_waiting: TTLCache[str, None] = TTLCache(100_000, 3600, context.clock)

    def assess(self, pod: Pod, offered: Mask) -> Assessment | None:
        if not (self._constraints.may_apply(pod) or self._waits_for_an_offer(pod)):
            return None
        assessment = PolicyAssessment(pod, offered, self.pricers)
        work = WorkLimit(self._context.deferred, assessment, pod.namespace)
        try:
            constraints = self._constraints.of(pod, work)
            if not constraints and self._waits_for_an_offer(pod):
                assessment.retry_on_timer = True
                why = "node(s) refused: waiting for a ConstraintPolicyOffer (retryOnNoOffers)"
                raise Blocked(NO_OFFER.refusal(why))
            for constraint in constraints:
                assessment.add(constraint, work)
        except Blocked as blocked:
            return blocked.apply_to(assessment, self._context.index)
        return assessment if constraints else None

    def filtered(self, pod: Pod, passed: Sequence[str], *, parked: bool) -> None:
        if passed and self._context.options.wait_for_offers:
            self._done_waiting[pod.uid] = None

    def binding(self, pod: Pod, node: str) -> AbstractAsyncContextManager[None]:
        return self.pricers.underlay.binding(pod, node)

    def start(self) -> None:
        self.pricers.underlay.start()

    async def run(self) -> None:
        try:
            await self._channels.run()
        finally:
            await self.close()

    async def close(self) -> None:
        tasks = self.pricers.caller.tasks | self.pricers.underlay.tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._channels.close()

    def _has_offer(self, pod: Pod) -> bool:
        try:
            work = WorkLimit(self._context.deferred, Assessment(), pod.namespace)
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
