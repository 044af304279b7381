"""The storage rules, applied to one pod."""

from extender.engine.ledger import Until
from extender.engine.nodes import Mask, Values
from extender.engine.plugins import Assessment, Condition
from extender.engine.signals import Topic
from extender.pods.context import Context
from extender.pods.plugin import Blocked, Lookup, PodPlugin
from extender.pods.pod import Pod
from extender.pods.storage import locality
from extender.pods.storage.capacity import Capacity
from extender.pods.storage.charges import Charges
from extender.pods.storage.demand import Demand, resolve
from extender.pods.storage.holds import Holds
from extender.pods.storage.reasons import not_yet
from extender.pods.storage.sources import source_conditions
from extender.pods.storage.state import NODE_STATES, StorageState

STARTED = ("storage", "started")


class StorageAssessment(Assessment):
    def __init__(self, pod: Pod, state: StorageState, holds: Holds) -> None:
        super().__init__()
        self.demand = Demand()
        self.capacity: Capacity | None = None
        self._pod = pod
        self._state = state
        self._holds = holds

    def scores(self) -> Values | None:
        return self.capacity.scores() if self.capacity else None

    def settling(self, contended: Mask) -> set[Topic]:
        return self._state.ledger.settling(self.demand.needs, contended)

    def hold(self, passed: Mask, until: Until) -> None:
        self._holds.release(self._pod)
        if self.capacity and passed.any():
            self._holds.take(self._pod, self.demand.new, self.capacity, passed, until)


class StoragePlugin(PodPlugin):
    def __init__(self, context: Context) -> None:
        self._context = context
        self.state = StorageState(context)
        self._charges = Charges(context, self.state)
        self._holds = Holds(context, self.state, self._charges)
        self._starting_since: float | None = None

    def start(self) -> None:
        if self._context.options.startup_quiet:
            self._starting_since = self._context.clock()

    def tick(self) -> None:
        self._charges.tick()
        if self._starting_since is None:
            return
        # Our predecessor's holds are lost, so wait for the writes that they covered to land.
        # Another scheduler could keep writing for ever, hence the upper limit.
        options, now = self._context.options, self._context.clock()
        quiet_for = now - max(self._starting_since, self._charges.last_selection)
        if quiet_for >= options.startup_quiet or now - self._starting_since >= options.hold_timeout:
            self._starting_since = None
            self._context.signals.emit(STARTED)

    def assess(self, pod: Pod, offered: Mask) -> Assessment | None:
        if not pod.claims:
            return None
        assessment = StorageAssessment(pod, self.state, self._holds)
        lookup = Lookup(assessment)
        try:
            assessment.demand = demand = resolve(pod, self.state, lookup)
            if not demand.claims:
                return assessment if assessment.unconfirmed else None
            assessment.depends_on.add(NODE_STATES)
            conditions = assessment.conditions
            conditions += locality.storage_node_conditions(demand.claims, self.state)
            for existing in demand.existing:
                conditions += locality.existing_volume_conditions(existing, self.state, lookup)
            for new in demand.new:
                conditions += locality.started_volume_conditions(new, self.state, lookup)
                conditions += source_conditions(new.claim, self.state, lookup)
        except Blocked as blocked:
            return blocked.close(assessment, self.state.index)
        if demand.new:
            self._assess_room(pod, assessment)
        return assessment

    def assess_binding(self, pod: Pod, node: str) -> Assessment | None:
        """A Pending claim may have been matched to a static volume since filter."""
        assessment = Assessment()
        lookup = Lookup(assessment)
        try:
            demand = resolve(pod, self.state, lookup)
            for new in demand.new:
                if new.claim.selected_node != node:
                    lookup.doubt(self.state.claims, new.claim.key)
                assessment.conditions += locality.started_volume_conditions(new, self.state, lookup)
            for existing in demand.existing:
                claim = existing.claim
                made_here = claim.selected_node == node and existing.name == claim.future_volume
                if not made_here or self.state.volumes.get(existing.name):
                    assessment.conditions += locality.existing_volume_conditions(
                        existing, self.state, lookup
                    )
        except Blocked as blocked:
            return blocked.close(assessment, self.state.index)
        return assessment

    def _assess_room(self, pod: Pod, assessment: StorageAssessment) -> None:
        volumes = assessment.demand.new
        if self._starting_since is not None:
            why = "the extender has just started, and waits for earlier placements to show"
            refusal = not_yet("starting", [volume.claim for volume in volumes], why)
            assessment.conditions.append(Condition(self.state.index.nowhere(), refusal, True))
            assessment.depends_on.add(STARTED)
        assessment.capacity = capacity = Capacity(volumes, pod.priority, self.state)
        since = self._context.clock() - self._context.options.hold_timeout
        assessment.conditions += capacity.conditions(since)
        assessment.depends_on.update(capacity.topics())
