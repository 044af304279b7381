"""Puts the storage rules, the holds and the claim annotations behind the pod pipeline."""

from prometheus_client import Gauge

from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment
from extender.kube.events import Notice
from extender.kube.resources import CLAIMS
from extender.pods.context import Context
from extender.pods.plugin import Blocked, Lookup, PodPlugin
from extender.pods.pod import Pod
from extender.pods.storage import locality
from extender.pods.storage.annotator import Annotator
from extender.pods.storage.assessment import STARTED, Parts, StorageAssessment
from extender.pods.storage.charges import Charges
from extender.pods.storage.controller import ControllerView
from extender.pods.storage.demand import resolve
from extender.pods.storage.disks import existing_disk_condition
from extender.pods.storage.hold_limits import HoldLimits
from extender.pods.storage.holds import Holds
from extender.pods.storage.pinned import Pinned, pinned_claims
from extender.pods.storage.stalls import Stall
from extender.pods.storage.state import StorageState

PINNED_CHECK_INTERVAL = 30.0
STALL_CHECK_INTERVAL = 1.0
STALLS_A_SECOND = 500


class StoragePlugin(PodPlugin):
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = state = StorageState(context)
        limits = HoldLimits(context)
        self._charges = Charges(context, state, limits)
        self.annotator = Annotator(context, state)
        holds = Holds(context, state, self._charges, limits)
        controller = ControllerView(context)
        self._parts = Parts(context, state, holds, limits, controller, self.annotator)
        self._starting_since: float | None = None
        self._next_pinned_check = self._next_stall_check = 0.0
        self._pinned: set[str] = set()
        Gauge(
            "extender_pinned_claims",
            "Pending claims whose selected node is full, cordoned or missing.",
            registry=context.metrics,
        ).set_function(lambda: len(self.pinned_claims()))
        Gauge(
            "extender_stalled_claims",
            "Claims for which no room is kept, since they cannot fit or make no progress.",
            registry=context.metrics,
        ).set_function(lambda: len(self.stalls()))

    def stalls(self) -> list[Stall]:
        return [*self._charges.stalls(), *self._parts.holds.stalls()]

    def pinned_claims(self) -> list[Pinned]:
        return list(pinned_claims(self._context, self.state, self._charges))

    def rebuild_charges(self) -> None:
        """The caches are filled."""
        self._charges.start()
        self._parts.holds.renominate()

    def start(self) -> None:
        self.rebuild_charges()
        self.annotator.start()
        self._charges.inheriting = bool(self._context.options.startup_quiet)
        if self._charges.inheriting:
            self._starting_since = self._context.clock()

    async def run(self) -> None:
        await self.annotator.worker.run()

    def tick(self) -> None:
        self._charges.tick()
        self._parts.holds.tick()
        self._parts.controller.tick()
        if self._context.acting and self._context.clock() >= self._next_stall_check:
            self._report_stalls()
        if self._context.acting and self._context.clock() >= self._next_pinned_check:
            self._report_pinned()
        if self._starting_since is None:
            return
        # Our predecessor's holds are lost, so wait for the writes that they covered to land.
        # Another scheduler could keep writing for ever, hence the upper limit.
        options, now = self._context.options, self._context.clock()
        quiet_for = now - max(self._starting_since, self._charges.last_selection)
        if quiet_for >= options.startup_quiet or now - self._starting_since >= options.hold_timeout:
            self._starting_since, self._charges.inheriting = None, False
            self._context.signals.emit(STARTED)

    def _report_stalls(self) -> None:
        """For as long as they last: Events expire, and doctor reads them."""
        stalls = self.stalls()
        rest = max(STALL_CHECK_INTERVAL, len(stalls) / STALLS_A_SECOND)
        self._next_stall_check = self._context.clock() + rest
        for stall in stalls:
            self._context.events.warn(stall.notice)

    def _report_pinned(self) -> None:
        self._next_pinned_check = self._context.clock() + PINNED_CHECK_INTERVAL
        pinned = self.pinned_claims()
        for each in pinned:
            if each.claim.uid in self._pinned:  # Seen twice, so not just a late status.
                message = f"The {each.message}. To free it: {each.fix}"
                self._context.events.warn(
                    Notice(CLAIMS, each.claim.key, each.claim.uid, "ClaimPinned", message)
                )
        self._pinned = {each.claim.uid for each in pinned}

    def assess(self, pod: Pod, offered: Mask) -> Assessment | None:
        if not pod.claims:
            return None
        assessment = StorageAssessment(pod, self._parts)
        try:
            assessment.apply_rules(starting=self._starting_since is not None)
        except Blocked as blocked:
            return blocked.apply_to(assessment, self.state.index)
        return assessment if assessment.conditions or assessment.unconfirmed else None

    def assess_binding(self, pod: Pod, node: str) -> Assessment | None:
        """A Pending claim may have been matched to a static volume since filter."""
        assessment, state = Assessment(), self.state
        lookup, conditions = Lookup(assessment), assessment.conditions
        try:
            demand = resolve(pod, state, lookup)
            for new in demand.pending:
                if new.claim.selected_node != node:
                    lookup.mark_for_refresh(state.claims, new.claim.key)
                conditions += locality.started_volume_conditions(new.claim, state, lookup)
            lvm = {existing.name for existing in demand.existing}
            for existing in (*demand.existing, *demand.existing_disks):
                claim = existing.claim
                made_here = claim.selected_node == node and existing.name == claim.future_volume
                if made_here and not state.made(existing.name):
                    continue
                if existing.name in lvm:
                    conditions += locality.existing_volume_conditions(existing, state, lookup)
                else:
                    conditions.append(existing_disk_condition(existing, state, lookup))
        except Blocked as blocked:
            return blocked.apply_to(assessment, state.index)
        return assessment
