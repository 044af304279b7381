"""Puts the drivers, the volume rules and the promises of room behind the pod pipeline."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment
from extender.pods.plugin import Blocked, Lookup, PodPlugin
from extender.pods.pod import Pod
from extender.pods.rules import Rule
from extender.pods.volumes.arrivals import Arrivals
from extender.pods.volumes.assessment import Keepers, VolumeAssessment
from extender.pods.volumes.case import Traffic, VolumeCase
from extender.pods.volumes.charges import Charges
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.freed import FreedClaims
from extender.pods.volumes.growth import Growth
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.holds import Holds
from extender.pods.volumes.leads import Leads
from extender.pods.volumes.preparer import Preparer
from extender.pods.volumes.reports import Reports
from extender.pods.volumes.rules.progress import STARTED
from extender.pods.volumes.storage import Storage


class VolumePlugin(PodPlugin):
    def __init__(
        self, storage: Storage, drivers: Sequence[Driver[Any]], rules: Sequence[Rule[VolumeCase]]
    ) -> None:
        self._context = storage.context
        self.storage = storage
        self.planner = Planner(storage, drivers)
        self._limits = HoldLimits(self._context)
        self._charges = Charges(storage, self.planner, self._limits)
        self._holds = Holds(storage, self.planner, self._charges, self._limits)
        self._traffic = traffic = Traffic(self._limits, Arrivals(storage), Leads(self._context))
        preparer = Preparer(storage, self._holds, traffic.leads)
        self._keepers = Keepers(
            storage.ledger, self._holds, preparer, traffic.arrivals, self.planner.available
        )
        self.reports = Reports(storage, self._charges, self._holds)
        self._starting_since: float | None = None
        self._timers = [
            self._charges.tick,
            self._holds.tick,
            Growth(storage).tick,
            FreedClaims(storage, self.planner).tick,
            storage.writer.tick,
            traffic.arrivals.tick,
            traffic.leads.tick,
            self.planner.available.tick,
        ]

        owned: list[tuple[Driver[Any] | None, Rule[Any]]] = [(None, each) for each in rules]
        owned += ((driver, each) for driver in drivers for each in driver.rules)
        owned.sort(key=lambda pair: pair[1].stage)
        self.rules = [each for _, each in owned]
        self._owned_rules = owned

    def rebuild_charges(self, *, inspecting: bool = False) -> None:
        """The caches are filled."""
        drivers = self.planner.drivers
        for at, driver in enumerate(drivers):
            driver.rebuild(drivers[:at], inspecting=inspecting)
        self._charges.start()
        self._holds.renominate()

    def start(self) -> None:
        self.rebuild_charges()
        self._charges.inheriting = bool(self._context.options.startup_quiet)
        if self._charges.inheriting:
            self._starting_since = self._context.clock()
        for driver in self.planner.drivers:
            driver.start()

    async def run(self) -> None:
        await self.storage.writer.worker.run()

    def tick(self) -> None:
        for tick in self._timers:
            tick()
        self._end_quiet_period()
        self.reports.tick()
        for driver in self.planner.drivers:
            driver.tick()

    def assess(self, pod: Pod, offered: Mask) -> Assessment | None:
        if not pod.claims:
            return None
        assessment = VolumeAssessment(pod, self._keepers)
        try:
            demand = self.planner.demand(pod, assessment, offered)
            assessment.adopt(self._apply(pod, demand, assessment, offered))
        except Blocked as blocked:
            return blocked.apply_to(assessment, self.storage.index)
        return assessment if assessment.conditions or assessment.unconfirmed else None

    def assess_binding(self, pod: Pod, node: str) -> Assessment | None:
        """A Pending claim may have been matched to a static volume since filter."""
        assessment, storage = Assessment(), self.storage
        lookup = Lookup(assessment)
        try:
            demand = self.planner.demand(pod, assessment)
            for new in demand.new:
                if new.claim.selected_node != node:
                    lookup.mark_for_refresh(storage.claims, new.claim.key)
            # One that was just made here needs no check, and our cache may not have it yet.
            demand.existing = [
                each
                for each in demand.existing
                if (each.claim.selected_node, each.claim.future_volume) != (node, each.name)
                or storage.placed_volume(each.name)
            ]
            self._apply(pod, demand, assessment, None)
        except Blocked as blocked:
            return blocked.apply_to(assessment, storage.index)
        return assessment

    @asynccontextmanager
    async def binding(self, pod: Pod, node: str) -> AsyncIterator[None]:
        """A pod that shares a claim may be bound before the watch shows this one's node."""
        arrivals = self._traffic.arrivals
        with suppress(Blocked):
            demand = self.planner.demand(pod, Assessment())
            arrivals.expect(pod, demand, self.storage.index.only([node]), binding=True)
        try:
            yield
        except BaseException:
            arrivals.forget(pod.uid)
            raise

    def _apply(
        self, pod: Pod, demand: Demand, assessment: Assessment, offered: Mask | None
    ) -> VolumeCase:
        """Raises Blocked."""
        starting = self._starting_since is not None
        case = VolumeCase(
            pod, demand, assessment, self.storage, self._traffic, offered, starting=starting
        )
        if demand.drivers:
            cases: dict[Driver[Any] | None, object] = {d: d.case(case) for d in demand.drivers}
            cases[None] = case
            for driver, rule in self._owned_rules:
                if rule.check and driver in cases and (rule.at_bind or not case.binding):
                    assessment.conditions += rule.check(cases[driver])
        return case

    def _end_quiet_period(self) -> None:
        if self._starting_since is None:
            return
        # Our predecessor's holds are lost, so wait for the writes that they covered to land.
        # Another scheduler could keep writing for ever, hence the upper limit.
        options, now = self._context.options, self._context.clock()
        quiet_for = now - max(self._starting_since, self._charges.last_selection)
        if quiet_for >= options.startup_quiet or now - self._starting_since >= options.hold_timeout:
            self._starting_since, self._charges.inheriting = None, False
            self._context.signals.emit(STARTED)
