"""Puts the drivers, the volume rules and the reservations behind the pod pipeline."""

from collections.abc import Sequence
from typing import Any

from extender.engine.nodes import Mask
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked, Rule
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import Lookup, PodPlugin
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.freed import FreedClaims
from extender.pods.volumes.preparer import Preparer
from extender.pods.volumes.reservations.cache_copies import CacheCopies
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.destinations import Destinations
from extender.pods.volumes.reservations.expansions import Expansions
from extender.pods.volumes.reservations.handover import Handover
from extender.pods.volumes.reservations.moves import Moves
from extender.pods.volumes.reservations.reports import Reports
from extender.pods.volumes.reservations.writer import ReservationWriter
from extender.pods.volumes.result import VolumeResult
from extender.pods.volumes.storage import Storage


class VolumePlugin(PodPlugin):
    def __init__(
        self, storage: Storage, drivers: Sequence[Driver[Any]], rules: Sequence[Rule[CycleState]]
    ) -> None:
        self.storage = storage
        self.drivers = sorted(drivers, key=lambda each: each.generic)
        self.planner = planner = Planner(storage, self.drivers)
        writer = ReservationWriter(storage)
        self.reservations = reservations = Reservations(storage, planner, writer)
        self._destinations = Destinations(storage, planner, reservations)
        self._expansions = Expansions(storage, writer)
        self.moves = Moves(storage, writer)
        self._cache_copies = CacheCopies(storage, writer)
        self._handover = Handover(storage, planner, reservations)
        self._preparer = Preparer(storage, reservations)
        self.reports = Reports(storage, reservations)
        FreedClaims(storage, planner)

        owned: list[tuple[Driver[Any] | None, Rule[Any]]] = [(None, each) for each in rules]
        owned += ((driver, each) for driver in drivers for each in driver.rules)
        owned.sort(key=lambda pair: pair[1].stage)
        self.rules = [each for _, each in owned]
        self._owned_rules = owned

    def rebuild(self) -> None:
        """The caches are filled, for `serve` or for a command's one look."""
        for at, driver in enumerate(self.drivers):
            driver.rebuild(self.drivers[:at])
        self.reservations.rebuild()
        self._destinations.rebuild()
        self._expansions.rebuild()

    def start(self) -> None:
        self.rebuild()
        self._cache_copies.rebuild()
        self._handover.start()
        self.reports.start()
        for driver in self.drivers:
            driver.start()

    def filtered(self, pod: Pod, passed: Sequence[str], *, parked: bool) -> None:
        self._handover.filtered(pod, parked=parked)

    async def run(self) -> None:
        await self.storage.writer.worker.run()

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        if not pod.claims:
            return None
        result = VolumeResult(
            pod, self.storage, self.reservations, self._preparer, self.planner.available
        )
        try:
            demand = self.planner.demand(pod, result, offered)
            result.adopt(self.apply_rules(pod, demand, result, offered))
        except Blocked as blocked:
            return blocked.apply_to(result, self.storage.index)
        return result if result.filters or result.unconfirmed else None

    def assess_binding(self, pod: Pod, node: str) -> PluginResult | None:
        """A Pending claim may have been matched to a static volume since filter."""
        result, storage = PluginResult(), self.storage
        lookup = Lookup(result)
        try:
            demand = self.planner.demand(pod, result)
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
            self.apply_rules(pod, demand, result, None)
        except Blocked as blocked:
            return blocked.apply_to(result, storage.index)
        return result

    def apply_rules(
        self, pod: Pod, demand: Demand, result: PluginResult, offered: Mask | None
    ) -> CycleState:
        """Raises Blocked."""
        cycle = CycleState(pod, demand, result, self.storage, self.reservations, offered)
        if demand.drivers:
            used = (each for each in self.drivers if each in demand.drivers)
            cycles: dict[Driver[Any] | None, object] = {each: each.cycle(cycle) for each in used}
            cycles[None] = cycle
            for driver, rule in self._owned_rules:
                if rule.check and driver in cycles and (rule.at_bind or not cycle.binding):
                    result.filters += rule.check(cycles[driver])
        return cycle
