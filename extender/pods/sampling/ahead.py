"""Nominates for new pods before kube-scheduler gets to them. Nothing depends on it.

If few nodes can take a pod, that spares it a sample that would miss, or a look at every node.
With a shortlist of one, it spares it a sample of which we would pass a single node.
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
from extender.pods.sampling.line import Line
from extender.pods.sampling.nominations import Nomination, Nominations
from extender.pods.sampling.offers import Offers
from extender.pods.sampling.targets import Targets

log = structlog.get_logger()

FEW_NODES = 16
DEAR_SAMPLE = 200
"""Filtering so many nodes costs kube-scheduler more than a nomination costs the API server."""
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
        self._line = Line()
        self._made: list[Nomination] = []
        self._writes: set[asyncio.Task[None]] = set()
        self._work = asyncio.Event()
        context.pods.subscribe(self._on_pod)

    def start(self) -> None:
        for pod in self._context.pods:
            self._on_pod(pod.key, None, pod)

    def tick(self) -> None:
        self._made = [each for each in self._made if not each.tried]
        if self._queue or self._line:
            self._work.set()

    def overtaken(self, pod: Pod) -> None:
        """kube-scheduler has reached the pod, so it is too late to nominate a node for it."""
        self._queue.pop(pod.key, None)
        self._line.leave(pod.key)
        if self._line.runs_low:
            self._work.set()

    async def run(self) -> None:
        try:
            while True:
                await self._work.wait()
                await self.work_off()
        finally:
            for write in self._writes:
                write.cancel()

    async def work_off(self) -> None:
        while (self._queue and len(self._made) < WINDOW) or self._next_in_line():
            if not (self._context.acting and self._nominations.allowed):
                self._queue.clear()
                self._line = Line()
            elif len(self._writes) >= WRITES_AT_ONCE:
                await asyncio.wait(self._writes, return_when=asyncio.FIRST_COMPLETED)
            else:
                if pod := self._next_in_line():
                    self._take_turn(pod)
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
            decision = self._decide(pod, self._context.index.known())
            if node := self._one_of_few(pod, decision):
                self._made.append(ours := self._nominations.begin(pod, node))
                write = self._begin_write(ours)
                claims = (self._context.claims.get(use.key) for use in pod.claims)
                if not all(claim and claim.volume_name for claim in claims):
                    await asyncio.wait([write], timeout=GAP)
            elif self._is_ours_to_place(pod, decision) and len(self._line) < BACKLOG:
                self._line.join(key)

    def _one_of_few(self, pod: Pod, decision: Decision) -> str:
        count = np.count_nonzero(decision.passed)
        # Given every node, kube-scheduler makes a better choice than we can.
        most = 1 if self._offers.are_whole(pod.scheduler) else FEW_NODES
        if not 0 < count <= most or decision.not_yet or decision.awaits_answers:
            return ""
        if count > 1:
            admitting = self._targets.admitting(pod, Assessment())
            decision = Decision(admitting, decision.assessments)
        return self._targets.best(pod, decision, wary=False) if some(decision.passed) else ""

    def _is_ours_to_place(self, pod: Pod, decision: Decision) -> bool:
        """Only room may rank its nodes: any other order depends on where the pods before it go."""
        if self._context.options.shortlist != 1 or pod.has_soft_constraints or pod.keeps_apart:
            return False
        by_room = [each.proportional for each in decision.assessments]
        return bool(by_room) and all(by_room)

    def _next_in_line(self) -> Pod | None:
        pod = self._context.pods.get(self._line.first)
        return pod if pod and self._offers.largest(pod.scheduler) >= DEAR_SAMPLE else None

    def _take_turn(self, pod: Pod) -> None:
        if not self._line.advance() or not self._is_new(pod):
            return
        with self._context.faults.guard(PODS, pod.key, pod.uid):
            # With a node to itself, it need not wait for the writes of the pods before it.
            nodes = self._targets.admitting(pod, Assessment()) & ~self._nominations.awaited()
            decision = self._decide(pod, nodes)
            if some(decision.passed) and self._is_ours_to_place(pod, decision):
                node = self._targets.best(pod, decision, wary=True)
                self._begin_write(self._nominations.begin(pod, node))

    def _begin_write(self, ours: Nomination) -> asyncio.Task[None]:
        write = asyncio.create_task(self._write(ours))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)
        return write

    async def _write(self, ours: Nomination) -> None:
        try:
            await self._nominations.write(ours, "ahead")
        except ApiError as error:
            log.info("cannot nominate ahead", pod=ours.pod.key, error=str(error))

    def _is_new(self, pod: Pod) -> bool:
        untouched = pod.waiting and not (pod.attempted or pod.nominated_node)
        return untouched and pod.scheduler in self._context.options.scheduler_names

    def _on_pod(self, key: str, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid and new.waiting and not new.attempted):
            self._line.leave(key)
        if not new or (old and old.uid == new.uid) or not self._context.acting:
            return
        if self._is_new(new) and self._offers.can_be_samples and len(self._queue) < BACKLOG:
            self._queue[key] = None
            self._work.set()
