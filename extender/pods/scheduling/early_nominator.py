"""Nominates for new pods before kube-scheduler gets to them. Nothing depends on it.

If few nodes are right for a pod, this spares it a sample that would miss them, and a failed cycle.
filter checks the node again when kube-scheduler offers it.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import structlog
from cachetools import TTLCache

from extender.engine.decision import Decision
from extender.engine.nodes import some
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.kube.client import ApiError
from extender.pods.cluster.assumed import AssumedPod, Basis
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.best_nodes import BestNodes
from extender.pods.scheduling.decider import Decider
from extender.pods.scheduling.nominator import Nominator
from extender.pods.scheduling.pending import PendingPod, PendingPods, State
from extender.pods.scheduling.sample_sizes import SMALLEST_SAMPLE, SampleSizes

log = structlog.get_logger()

SAFE_HITS = 2
"""If a sample is expected to have so many of the good nodes, it seldom has none."""
MAX_IN_FLIGHT = 8
WINDOW = 256
"""Nominations that wait to be tried. Each keeps CPU and room from other pods meanwhile."""
BACKLOG = 10_000
ALIKE_SECONDS = 0.5
"""If any sample will do for one pod, pods like it are not looked at for this long."""


class EarlyNominator:
    def __init__(
        self,
        context: Context,
        decider: Decider,
        sizes: SampleSizes,
        best_nodes: BestNodes,
        pending: PendingPods,
        nominator: Nominator,
    ) -> None:
        self._context = context
        self._decider = decider
        self._sizes = sizes
        self._best_nodes = best_nodes
        self._pending = pending
        self._nominator = nominator
        self._queue: dict[str, None] = {}
        self._easy: TTLCache[Hashable, None] = TTLCache(BACKLOG, ALIKE_SECONDS, context.clock)
        """The likeness of each pod that has lately needed no nomination."""
        self._writes: set[asyncio.Task[None]] = set()
        self._work = asyncio.Event()
        context.pods.subscribe(self._on_pod)
        context.assumed.listeners.append(self._on_assumed)

    def start(self) -> None:
        for pod in self._context.pods:
            self._on_pod(pod.key, None, pod)

    async def run(self) -> None:
        try:
            while True:
                await self._work.wait()
                await self.work_off()
        finally:
            for write in self._writes:
                write.cancel()

    async def work_off(self) -> None:
        while self._queue and len(self._context.assumed.by_basis[Basis.NOMINATED]) < WINDOW:
            if not self._context.acting:
                self._queue.clear()
            elif len(self._writes) >= MAX_IN_FLIGHT:
                await asyncio.wait(self._writes, return_when=asyncio.FIRST_COMPLETED)
            else:
                del self._queue[key := next(iter(self._queue))]
                if (pod := self._context.pods.get(key)) and self._is_new(pod):
                    with self._context.guard(pod), suppress(Blocked):
                        if (likeness := self._likeness(pod)) not in self._easy:
                            self._consider(pod, likeness)
                await asyncio.sleep(0)
        self._work.clear()

    def _consider(self, pod: Pod, likeness: Hashable) -> None:
        """Raises Blocked."""
        share, reads = self._sizes.expected_share(pod.scheduler), PluginResult()
        decision = self._decider.decide(pod, self._context.model.nodes.exists.values)
        passing = np.count_nonzero(decision.passed)
        if not passing or decision.not_yet or decision.awaits_answers:
            return
        # Given every node, kube-scheduler makes a better choice than we can.
        if passing > 1 and share > 1 / 2:
            return
        # Room and load alone seldom set a few nodes apart, so such a pod is not worth the ranking.
        if passing * share >= SAFE_HITS and not (
            pod.has_soft_constraints or decision.has_preferences
        ):
            self._easy[likeness] = None
            return
        decision = Decision(self._best_nodes.feasible(pod, reads), decision.results)
        if not some(decision.passed):
            return
        ranking = self._best_nodes.rank(pod, decision, reads)
        if np.count_nonzero(ranking.good) * share < SAFE_HITS:
            record = self._pending.of(pod)
            self._nominator.intend(record, ranking.best, Basis.NOMINATED)
            write = asyncio.create_task(self._write(record))
            self._writes.add(write)
            write.add_done_callback(self._writes.discard)

    def _likeness(self, pod: Pod) -> Hashable:
        """Equal for the pods of one template whose claims are alike."""
        claims = filter(None, (self._context.claims.get(use.key) for use in pod.claims))
        wants = [
            (c.storage_class, c.size, c.source, c.volume_name, c.selected_node) for c in claims
        ]
        template = pod.owner or (*pod.labels.items(), *pod.annotations.items())
        return id(pod.spec), pod.scheduler, pod.priority, template, *wants

    async def _write(self, record: PendingPod) -> None:
        try:
            await self._nominator.write(record, "ahead")
        except ApiError as error:
            log.info("cannot nominate ahead", pod=record.pod.key, error=str(error))
            self._nominator.withdraw(record)

    def _is_new(self, pod: Pod) -> bool:
        record = self._pending.get(pod.uid)
        unanswered = not record or record.state in (State.NEW, State.INHERITED)
        untouched = pod.waiting and not (pod.attempted or pod.nominated_node)
        return unanswered and untouched and self._context.is_ours(pod)

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if not new or old or not self._context.acting:
            return
        sampled = self._context.nodes.count > SMALLEST_SAMPLE
        if sampled and self._is_new(new) and len(self._queue) < BACKLOG:
            self._queue[key] = None
            self._work.set()

    def _on_assumed(self, old: AssumedPod | None, _new: AssumedPod | None) -> None:
        if self._queue and old and old.basis is Basis.NOMINATED:
            self._work.set()
