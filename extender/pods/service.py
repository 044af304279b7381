"""Puts the pod pipeline together and keeps it running."""

import asyncio
import time

import structlog
from prometheus_client import Gauge

from extender.engine.signals import Clock
from extender.kube.client import KubeClient
from extender.pods.binder import Binder
from extender.pods.context import Context
from extender.pods.options import Options
from extender.pods.pipeline import Pipeline
from extender.pods.plugin import PodPlugin
from extender.pods.policies.plugin import PolicyPlugin
from extender.pods.storage.plugin import StoragePlugin

log = structlog.get_logger()

TICK = 0.1


class PodService:
    def __init__(self, client: KubeClient, options: Options, clock: Clock = time.monotonic) -> None:
        self.context = context = Context(client, options, clock)
        self.plugins: list[PodPlugin] = [
            StoragePlugin(context),
            PolicyPlugin(context, tries=lambda pod: self.pipeline.waker.tries(pod)),
        ]
        self.pipeline: Pipeline = Pipeline(context, self.plugins)
        self.binder = Binder(context, self.plugins)
        self._started = False
        Gauge(
            "extender_holds",
            "Claims whose room is held on several nodes.",
            registry=context.metrics,
        ).set_function(lambda: len(context.ledger.holds))

    def not_ready(self) -> str:
        """Why the verbs cannot be answered, if so."""
        if self._started:
            return ""
        return (
            f"the extender is not ready: still listing {', '.join(self.context.cache.unfilled())}"
        )

    def start(self) -> None:
        for plugin in self.plugins:
            plugin.start()
        self.pipeline.waker.start()
        self._started = True

    def tick(self) -> None:
        for plugin in self.plugins:
            plugin.tick()
        self.pipeline.waker.tick()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.context.cache.run())
            tasks.create_task(self.context.events.run())
            await self.context.cache.filled()
            self.start()
            log.info("ready")
            tasks.create_task(self.pipeline.waker.run())
            for plugin in self.plugins:
                tasks.create_task(plugin.run())
            while True:
                await asyncio.sleep(TICK)
                self.tick()
