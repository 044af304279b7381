"""Nominates for new pods that few nodes can take, before kube-scheduler gets to them.

That spares it a sample that would miss, or a look at every node. Nothing depends on it.
"""

import asyncio
from collections.abc import Callable

import numpy as np
import structlog

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, some
from extender.engine.plugins import Assessment
from extender.kube.client import ApiError
from extender.kube.resources import PODS
from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.sampling.nominations import Nomination, Nominations
from extender.pods.sampling.offers import Offers
from extender.pods.sampling.targets import Targets

log = structlog.get_logger()

FEW_NODES = 16
WRITES_AT_ONCE = 8
WINDOW = 256
"""Nominations that wait to be tried. Each keeps CPU and room from other pods meanwhile."""
BACKLOG = 10_000
GAP = 0.05
"""A new claim's nomination takes room, so the next pod waits this long for its write."""


class Ahead:
    def __init__(
        self,
        context: Context,
        decide: Callable[[Pod, Mask], Decision],
        offers: Offers,
        targets: Targets,
        nominations: Nominations,
    ) -> None:
        self._context = context
        self._decide = decide
        self._offers = offers
        self._targets = targets
        self._nominations = nominations
        self._queue: dict[str, None] = {}
        self._made: list[Nomination] = []
        self._writes: set[asyncio.Task[None]] = set()
        self._work = asyncio.Event()
        context.pods.subscribe(self._on_pod)

    def start(self) -> None:
        for pod in self._context.pods:
            self._on_pod(pod.key, None, pod)

    def tick(self) -> None:
        self._made = [each for each in self._made if not each.tried]
        if self._queue:
            self._work.set()

    def overtaken(self, pod: Pod) -> None:
        """kube-scheduler has got to it."""
        self._queue.pop(pod.key, None)

    async def run(self) -> None:
        try:
            while True:
                await self._work.wait()
                await self.work_off()
        finally:
            for write in self._writes:
                write.cancel()

    async def work_off(self) -> None:
        while self._queue and len(self._made) < WINDOW:
            if not (self._context.acting and self._nominations.allowed):
                self._queue.clear()
            elif len(self._writes) >= WRITES_AT_ONCE:
                await asyncio.wait(self._writes, return_when=asyncio.FIRST_COMPLETED)
            else:
                await self._take_next()
                await asyncio.sleep(0)
        self._work.clear()

    async def _take_next(self) -> None:
        key = next(iter(self._queue))
        del self._queue[key]
        if not (pod := self._context.pods.get(key)) or not self._is_new(pod):
            return
        with self._context.faults.guard(PODS, pod.key, pod.uid):
            if node := self._node_for(pod):
                self._made.append(ours := self._nominations.begin(pod, node))
                self._writes.add(write := asyncio.create_task(self._write(ours)))
                write.add_done_callback(self._writes.discard)
                claims = (self._context.claims.get(use.key) for use in pod.claims)
                if not all(claim and claim.volume_name for claim in claims):
                    await asyncio.wait([write], timeout=GAP)

    def _node_for(self, pod: Pod) -> str:
        decision = self._decide(pod, self._context.index.known())
        count = np.count_nonzero(decision.passed)
        # Given every node, kube-scheduler makes a better choice than we can.
        most = 1 if self._offers.are_whole(pod.scheduler) else FEW_NODES
        if not 0 < count <= most or decision.not_yet or decision.awaits_answers:
            return ""
        if count > 1:
            admitting = self._targets.admitting(pod, Assessment())
            decision = Decision(admitting, decision.assessments)
        return self._targets.best(pod, decision, wary=False) if some(decision.passed) else ""

    async def _write(self, ours: Nomination) -> None:
        try:
            await self._nominations.write(ours, "ahead")
        except ApiError as error:
            log.info("cannot nominate ahead", pod=ours.pod.key, error=str(error))

    def _is_new(self, pod: Pod) -> bool:
        untouched = pod.waiting and not (pod.attempted or pod.nominated_node)
        return untouched and pod.scheduler in self._context.options.scheduler_names

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if not new or (old and old.uid == new.uid) or not self._context.acting:
            return
        if self._is_new(new) and self._offers.can_be_samples and len(self._queue) < BACKLOG:
            self._queue[key] = None
            self._work.set()
