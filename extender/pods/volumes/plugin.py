"""Puts the drivers, the volume rules and the promises of room behind the pod pipeline."""

import asyncio
from collections.abc import Sequence
from typing import Any

from extender.engine.budget import Awaited
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import Assessment, Verb
from extender.pods.plugin import Blocked, Lookup, PodPlugin
from extender.pods.pod import Pod
from extender.pods.rules import Check, Rule
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.case import Request, VolumeCase
from extender.pods.volumes.charges import Charges
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.holds import Holds
from extender.pods.volumes.reports import Reports
from extender.pods.volumes.rules.progress import STARTED
from extender.pods.volumes.storage import Storage

_Checks = Sequence[tuple[Driver[Any] | None, Check[Any]]]
"""Each with the driver whose rule it is, if any."""


class _VolumeAssessment(Assessment):
    def __init__(self, pod: Pod, storage: Storage, holds: Holds) -> None:
        super().__init__()
        self._pod = pod
        self._ledger = storage.ledger
        self._holds = holds
        self.demand = Demand()
        self.capacity: Capacity | None = None
        self.requests: Sequence[Request] = ()

    def scores(self) -> Values | None:
        return self.capacity.scores() if self.capacity else None

    def ask(self, verb: Verb) -> list[Awaited]:
        self.retry_on_timer |= bool(self.requests)  # So that a failure reaches the pod's reason.
        return [awaited for request in self.requests for awaited in request(verb)]

    def settling(self, contended: Mask) -> list[Awaited]:
        return self._ledger.settling(self.demand.needs, contended)

    def hold(self, passed: Mask, verb: Verb) -> None:
        self._holds.release(self._pod)
        if some(passed):
            self._holds.take(self._pod, self.demand, self.capacity, passed, verb)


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
        self.reports = Reports(storage, self._charges, self._holds)
        self._starting_since: float | None = None

        owned: list[tuple[Driver[Any] | None, Rule[Any]]] = [(None, each) for each in rules]
        owned += ((driver, each) for driver in drivers for each in driver.rules)
        owned.sort(key=lambda pair: pair[1].stage)
        self.rules = [each for _, each in owned]
        self._checks = [(driver, each.check) for driver, each in owned if each.check]
        self._bind_checks = [(d, each.check) for d, each in owned if each.check and each.at_bind]

    def rebuild_charges(self) -> None:
        """The caches are filled."""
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
        async with asyncio.TaskGroup() as tasks:
            for driver in self.planner.drivers:
                tasks.create_task(driver.run())

    def tick(self) -> None:
        self._charges.tick()
        self._holds.tick()
        self._end_quiet_period()
        self.reports.tick()
        for driver in self.planner.drivers:
            driver.tick()

    def assess(self, pod: Pod, offered: Mask) -> Assessment | None:
        if not pod.claims:
            return None
        assessment = _VolumeAssessment(pod, self.storage, self._holds)
        try:
            assessment.demand = self.planner.demand(pod, Lookup(assessment))
            case = self._apply(self._checks, pod, assessment.demand, assessment)
        except Blocked as blocked:
            return blocked.apply_to(assessment, self.storage.index)
        assessment.capacity, assessment.requests = case.capacity, case.requests
        return assessment if assessment.conditions or assessment.unconfirmed else None

    def assess_binding(self, pod: Pod, node: str) -> Assessment | None:
        """A Pending claim may have been matched to a static volume since filter."""
        assessment, storage = Assessment(), self.storage
        lookup = Lookup(assessment)
        try:
            demand = self.planner.demand(pod, lookup)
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
            self._apply(self._bind_checks, pod, demand, assessment)
        except Blocked as blocked:
            return blocked.apply_to(assessment, storage.index)
        return assessment

    def _apply(
        self, checks: _Checks, pod: Pod, demand: Demand, assessment: Assessment
    ) -> VolumeCase:
        """Raises Blocked."""
        starting = self._starting_since is not None
        case = VolumeCase(pod, demand, assessment, self.storage, self._limits, starting=starting)
        if demand.drivers:
            cases: dict[Driver[Any] | None, object] = {d: d.case(case) for d in demand.drivers}
            cases[None] = case
            for driver, check in checks:
                if driver in cases:
                    assessment.conditions += check(cases[driver])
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
