"""Surveys the cluster when Prometheus asks, and keeps the figures for the next scrape.

A survey runs in short slices between the verbs. A small cluster's is done within the scrape that
starts it. A large cluster's goes on afterwards, so each scrape gets the survey before. Nothing is
surveyed unless someone scrapes, and only the leader has figures, so no sum counts twice.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from extender.pods.metrics import gauges
from extender.pods.metrics.gauges import GaugeSpec, Readings
from extender.pods.metrics.largest_claims import LargestClaims
from extender.pods.metrics.moves import read_moves
from extender.pods.metrics.pacer import Pacer
from extender.pods.metrics.pods import PodSurvey
from extender.pods.metrics.pools import read_pools
from extender.pods.scheduling.service import PodService

SCRAPE_WAIT = 1.0
"""Seconds for which a scrape waits for the survey."""
REUSE_SECONDS = 5.0
"""No survey begins so soon after the last one ended, however many scrape."""
OLDEST_SECONDS = 900.0
"""Older figures are withheld: a gap misleads less."""


@dataclass(slots=True)
class _Part:
    read: Callable[[Pacer], Awaitable[Readings]]
    read_at: float = -math.inf
    families: dict[GaugeSpec, GaugeMetricFamily] = field(default_factory=dict)


class ClusterMetrics(Collector):
    def __init__(self, service: PodService) -> None:
        self._context = service.context
        self._parts = [
            _Part(partial(read_pools, service.volumes.storage)),
            _Part(partial(read_moves, service.volumes)),
            _Part(LargestClaims(service.volumes).read),
            _Part(PodSurvey(service).read),
        ]
        self._task: asyncio.Task[None] | None = None
        self._ended_at = -math.inf
        self._context.metrics.register(self)

    async def before_scrape(self) -> None:
        context = self._context
        if not context.acting:
            return
        if not self._task or self._task.done():
            if context.clock() - self._ended_at < REUSE_SECONDS:
                return
            self._task = asyncio.create_task(self.survey(Pacer(context.clock)))
        await asyncio.wait([self._task], timeout=SCRAPE_WAIT)

    async def survey(self, pacer: Pacer) -> None:
        """A part that fails keeps its last figures, and does not stop the others."""
        for part in self._parts:
            began, families = self._context.clock(), {}
            with self._context.faults.shield("a survey for the metrics"):
                for gauge, values in (await part.read(pacer)).items():
                    families[gauge] = gauge.empty_family()
                    async for batch in pacer.batches(sorted(values)):
                        for labels in batch:
                            families[gauge].add_metric(labels, values[labels])
                part.read_at, part.families = began, families
        self._ended_at = self._context.clock()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now, families = self._context.clock(), {}
        parts = [part for part in self._parts if now - part.read_at <= OLDEST_SECONDS]
        if parts and self._context.acting:
            families[gauges.AGE] = gauges.AGE.empty_family()
            families[gauges.AGE].add_metric((), now - min(part.read_at for part in parts))
            for part in parts:
                families |= part.families
        for gauge in gauges.ALL:
            yield families.get(gauge) or gauge.empty_family()
