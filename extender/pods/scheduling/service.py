"""Keeps the pod pipeline running."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from extender.kube.access import TO_REVIEW, AccessCheck, Permission
from extender.pods.framework.context import Context
from extender.pods.framework.plugin import PodPlugin
from extender.pods.policies.plugin import PolicyPlugin
from extender.pods.policies.underlay import pending_releases
from extender.pods.scheduling.binder import Binder
from extender.pods.scheduling.data_node_events import DataNodeEvents
from extender.pods.scheduling.leadership import Leadership
from extender.pods.scheduling.pipeline import Pipeline
from extender.pods.scheduling.places.plugin import KeptPlaces
from extender.pods.scheduling.places.successors import CONTROLLERS
from extender.pods.volumes.kept_nodes import KeptNodes
from extender.pods.volumes.move_targets import MoveTargets
from extender.pods.volumes.plugin import VolumePlugin

log = structlog.get_logger()

REVIEW_INTERVAL = 0.25
"""Seconds between checks of the caches' ages."""
FORGET_NODES_INTERVAL = 5.0
RESTART_PAUSE = 1.0


_BESIDES_THE_CACHES = {
    Permission("patch", "", "pods"),
    Permission("patch", "", "pods/status"),
    Permission("patch", "", "persistentvolumeclaims"),
    Permission("create", "", "pods/binding"),
    Permission("create", "", "events"),
    TO_REVIEW,
    *(Permission(*each, pending_releases.CONFIG_MAP) for each in pending_releases.PERMISSIONS),
}


class PodService:
    def __init__(self, context: Context, volumes: VolumePlugin) -> None:
        options = context.options
        self.context = context
        self.volumes = volumes
        self.policies = PolicyPlugin(context, tries=lambda pod: self.pipeline.waker.tries(pod))
        targets = MoveTargets(volumes.storage, volumes.moves)
        self.kept_places = KeptPlaces(volumes, [volumes, self.policies])
        keepers = [KeptNodes(context), self.kept_places, targets]
        self.plugins: list[PodPlugin] = [volumes, self.policies, *keepers]
        self.pipeline: Pipeline = Pipeline(context, self.plugins, volumes.storage)
        self.binder = Binder(context, self.plugins)
        self._data_node_events = DataNodeEvents(context, volumes, self.pipeline.decider)
        self._leadership = Leadership(context.cache, options.lease, options.host, self._review)
        self.access = AccessCheck(context.client, self.permissions)
        self._filled = False
        self._stale: list[str] = []
        context.gauge(
            "extender_holds",
            "Claims with a tentative reservation.",
            lambda: len(context.ledger.tentative),
        )
        context.gauge(
            "extender_leading",
            "1 while the extender is ready and its scheduler leads.",
            lambda: context.acting,
        )
        context.gauge(
            "extender_wait_budget_seconds",
            "What is left of the budget for waiting.",
            context.wait_budget.left,
        )
        context.cache.publish_ages(context.metrics)

    def permissions(self) -> set[Permission]:
        """Everything that serving needs."""
        watched = (store.resource for store in self.context.cache.stores.values())
        return _BESIDES_THE_CACHES | {
            Permission(verb, resource.group, resource.plural, resource.only)
            for resource in (*watched, *CONTROLLERS.values())
            for verb in resource.verbs
        }

    def not_ready(self) -> str:
        """Why the extender cannot serve, if so."""
        if missing := self.access.missing:
            return f"the extender is not ready: it may not {', '.join(map(str, missing))}"
        if not self._filled:
            unfilled = ", ".join(self.context.cache.unfilled() or ["its permissions"])
            return f"the extender is not ready: still listing {unfilled}"
        if self._stale:
            return f"the extender is cut off: it has had no recent word on {', '.join(self._stale)}"
        return ""

    def cannot_answer(self) -> str:
        """Why the verbs cannot be answered, if so. A standby is ready, but has nobody's holds."""
        if self.context.acting:
            return ""
        lease = self.context.options.lease
        return (
            self.not_ready()
            or f"the extender is on standby: its scheduler does not hold Lease {lease}"
        )

    def start(self) -> None:
        """The caches are filled."""
        self._filled = True
        self._review()
        self.context.deadlines.every(REVIEW_INTERVAL, self._review)
        self.context.deadlines.every(FORGET_NODES_INTERVAL, self.context.index.forget_unused)

    async def run(self, on_ready: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.context.cache.run())
            tasks.create_task(self.context.events.run())
            tasks.create_task(self.access.run())
            await self.context.cache.filled()
            await self.access.passed.wait()
            self.start()
            on_ready()
            log.info("ready")
            tasks.create_task(self._keep_running("the waker", self.pipeline.waker.worker.run))
            tasks.create_task(
                self._keep_running("nominating ahead", self.pipeline.early_nominator.run)
            )
            for plugin in self.plugins:
                tasks.create_task(self._keep_running(type(plugin).__name__, plugin.run))
            await self.context.deadlines.run()

    async def _keep_running(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            with self.context.faults.shield(name):
                return await work()
            await asyncio.sleep(RESTART_PAUSE)

    def _review(self) -> None:
        context = self.context
        self._stale = context.cache.older_than(context.options.max_cache_age)
        was_acting, context.acting = context.acting, not self.not_ready() and self._leadership.ours
        context.events.muted = not context.acting
        if context.acting and not was_acting:
            log.info("leading")
            context.cache.report_unreadable()
            self._data_node_events.start()
            parts: list[PodPlugin | Pipeline] = [*self.plugins, self.pipeline]
            for part in parts:
                with context.faults.shield(f"{type(part).__name__}'s start"):
                    part.start()
        elif was_acting and not context.acting:
            log.warning("no longer leading", cause=self.cannot_answer())
