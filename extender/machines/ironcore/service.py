"""Runs the scheduler while this instance holds the Lease and its caches are current."""

import asyncio
import time

import structlog
from prometheus_client import CollectorRegistry, Gauge

from extender.engine.signals import Clock, pause_until
from extender.kube.client import KubeClient
from extender.kube.election import Election
from extender.kube.events import EventPoster
from extender.kube.faults import Faults
from extender.kube.informer import Pacing
from extender.machines.ironcore.fleet import Fleet
from extender.machines.ironcore.rules import Rules
from extender.machines.ironcore.scheduler import Scheduler

log = structlog.get_logger()

TICK = 0.1
REPORTER = "machine-scheduler"


class IronCoreService:
    def __init__(
        self,
        client: KubeClient,
        lease: str,
        lease_duration: float,
        max_cache_age: float,
        clock: Clock = time.monotonic,
        *,
        separate_stocks: bool = False,
    ) -> None:
        self.metrics = CollectorRegistry()
        self.events = EventPoster(client, clock, REPORTER)
        self.events.muted = True
        faults = Faults(self.events, self.metrics)
        self.fleet = Fleet(client, Pacing.within(max_cache_age), clock, faults)
        # We act only on a cache within the age limit, so by then it shows any patch that landed.
        hold_timeout = 2 * max_cache_age
        rules = Rules(self.fleet, separate_stocks=separate_stocks)
        self.scheduler = Scheduler(
            client, self.fleet, rules, self.events, self.metrics, hold_timeout, clock
        )
        self._election = Election(
            client, lease, lease_duration, clock, lambda: not self._cache_problem()
        )
        self._max_cache_age = max_cache_age
        self._acting = self._filled_before = False
        leading = Gauge("extender_leading", "1 while it places machines.", registry=self.metrics)
        leading.set_function(lambda: self._acting)
        self.fleet.cache.publish_ages(self.metrics)

    def not_ready(self) -> str:
        """A standby is ready."""
        return self._cache_problem() or self._election.problem

    def _cache_problem(self) -> str:
        if not self._filled_before and (unfilled := self.fleet.cache.unfilled()):
            return f"still listing {', '.join(unfilled)}"
        if stale := self.fleet.cache.older_than(self._max_cache_age):
            return f"cut off: there has been no recent word on {', '.join(stale)}"
        return ""

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.events.run())
                tasks.create_task(self._election.run())
                watching = tasks.create_task(self.fleet.cache.run())
                while True:
                    while not self._election.leading:
                        await asyncio.sleep(TICK)
                    # A watch may trail the last leader's patches, and a new list cannot.
                    watching.cancel()
                    await asyncio.wait([watching])
                    self._filled_before |= not self.fleet.cache.unfilled()
                    self.fleet.cache.reset_synced()
                    watching = tasks.create_task(self.fleet.cache.run())
                    await self.fleet.cache.filled()
                    await self._lead()
        finally:
            await self.scheduler.worker.drain()
            await self._election.resign()

    async def _lead(self) -> None:
        log.info("leading", lease=self._election.key)
        self.events.muted = False
        self.fleet.cache.report_unreadable()
        self.scheduler.start()
        while self._election.leading:
            self._acting = not self.fleet.cache.older_than(self._max_cache_age)
            self.scheduler.worker.work.clear()
            rest = self.scheduler.step() if self._acting else TICK
            await pause_until(self.scheduler.worker.work, min(rest, TICK))
        self._acting = False
        self.events.muted = True
        self.scheduler.stop()
        log.warning("no longer leading", lease=self._election.key)
