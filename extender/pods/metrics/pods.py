"""The pods that wait or are stranded, and the room that they ask for."""

from collections import Counter
from collections.abc import Container, Sequence

from extender.kube.resources import PODS
from extender.pods.cluster.deferred import BUSY
from extender.pods.cluster.pod import Pod
from extender.pods.metrics import gauges
from extender.pods.metrics.causes import NOT_JUDGED, Causes
from extender.pods.metrics.gauges import Readings, named_or_other
from extender.pods.metrics.pacer import Pacer
from extender.pods.scheduling.decider import FAULT
from extender.pods.scheduling.service import PodService
from extender.pods.volumes.stuck_pods import stranded_by, unprovisionable_claim

MOST_JUDGED = 1000
"""In one survey. The other pods keep their last cause, and go first in the next."""
MOST_TRIES = 5
"""For one pod. Each of its selectors that is new to the extender can take one."""
JUDGING_SECONDS = 60.0
"""After so long a survey judges no further pod, so that the other figures stay fresh."""


class PodSurvey:
    def __init__(self, service: PodService) -> None:
        self._service = service
        self._context = service.context
        self._causes: dict[str, str] = {}
        """By the UID of each waiting pod that has been judged, the longest ago first."""

    async def read(self, pacer: Pacer) -> Readings:
        volumes = self._service.volumes
        storage = volumes.storage
        waiting: list[Pod] = []
        claims_in_use: set[str] = set()
        stranded: Counter[str] = Counter()
        with_node_name = 0
        async for batch in pacer.batches(list(self._context.pods), 50):
            for pod in batch:
                if pod.waiting:
                    waiting.append(pod)
                if not pod.claims or pod.finished:
                    continue
                # A pod whose every replica is on a dead node counts once.
                if dead := stranded_by(pod, volumes):
                    stranded[min(dead)] += 1
                if pod.node:
                    with_node_name += bool(unprovisionable_claim(pod, storage))
                    for use in pod.claims:
                        if storage.waiting[use.key]:
                            claims_in_use.add(use.key)
        by_cause = await self._count_causes(waiting, claims_in_use, pacer)
        by_cause["node-name"] += with_node_name
        by_node: Counter[tuple[str, ...]] = Counter()
        for node, label in named_or_other(stranded).items():
            by_node[(label,)] += stranded[node]
        return {
            gauges.PENDING_PODS: {(cause,): count for cause, count in (+by_cause).items()},
            gauges.PENDING_BYTES: await self._bytes_asked_for(waiting, pacer),
            gauges.STRANDED_PODS: by_node,
        }

    async def _count_causes(
        self, waiting: Sequence[Pod], claims_in_use: Container[str], pacer: Pacer
    ) -> Counter[str]:
        keys: dict[str, str] = {}
        unjudged: list[str] = []
        async for pods in pacer.batches(waiting):
            keys.update((pod.uid, pod.key) for pod in pods)
            unjudged += (pod.uid for pod in pods if pod.uid not in self._causes)
        known: dict[str, str] = {}
        async for uids in pacer.batches(list(self._causes)):
            known.update((uid, self._causes[uid]) for uid in uids if uid in keys)
        causes = Causes(self._service, claims_in_use)
        deadline = self._context.clock() + JUDGING_SECONDS
        for uid in [*unjudged, *known][:MOST_JUDGED]:
            if self._context.clock() > deadline:
                break
            await pacer.rest_if_due()
            known.pop(uid, None)
            if cause := await self._judge(keys[uid], uid, causes, pacer):
                known[uid] = cause
            else:
                del keys[uid]
        self._causes, counts = known, Counter(known.values())
        counts[NOT_JUDGED] += len(keys) - len(known)
        return counts

    async def _judge(self, key: str, uid: str, causes: Causes, pacer: Pacer) -> str:
        """Empty if the pod waits no more."""
        for _ in range(MOST_TRIES):
            if (cause := self._cause_now(key, uid, causes)) != BUSY.name:
                return cause
            if runner := self._context.deferred.runner:
                await pacer.wait_for(runner)
        return NOT_JUDGED

    def _cause_now(self, key: str, uid: str, causes: Causes) -> str:
        pod = self._context.pods.get(key)
        if not pod or pod.uid != uid or not pod.waiting:
            return ""
        try:
            return causes.of(pod)
        except Exception as error:
            self._context.faults.failed(PODS, key, uid, error)
            return FAULT.name

    async def _bytes_asked_for(
        self, waiting: Sequence[Pod], pacer: Pacer
    ) -> Counter[tuple[str, ...]]:
        """A claim that has its node is among that pool's reserved bytes instead."""
        asked: Counter[tuple[str, ...]] = Counter()
        seen: set[str] = set()
        async for pods in pacer.batches(waiting, 10):
            for key in {use.key for pod in pods for use in pod.claims} - seen:
                seen.add(key)
                claim = self._context.claims.get(key)
                if not claim or claim.volume_name or claim.selected_node:
                    continue
                if planned := self._service.volumes.planner.planned_volume(claim):
                    asked[(planned.pool.label,)] += planned.size * planned.replicas
        return asked
