"""The storage rules, applied to one pod."""

from dataclasses import dataclass

import numpy as np

from extender.engine.budget import AT_ONCE, Awaited
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import Assessment, Condition, Verb
from extender.kube.resources import CLAIMS
from extender.pods.claims import SKIP_AFFINITY, Claim
from extender.pods.context import Context
from extender.pods.deferred import WorkLimit
from extender.pods.plugin import Lookup
from extender.pods.pod import Pod
from extender.pods.storage import disks, locality
from extender.pods.storage.annotator import Annotator
from extender.pods.storage.capacity import Capacity
from extender.pods.storage.controller import ControllerView
from extender.pods.storage.demand import Demand, resolve
from extender.pods.storage.groups import Grouping
from extender.pods.storage.hold_limits import HoldLimits, rest_over
from extender.pods.storage.holds import Holds
from extender.pods.storage.reasons import blocked, not_yet, refusal
from extender.pods.storage.state import NODE_STATES, StorageState
from extender.pods.storage.volumes import NewVolume

STARTED = ("storage", "started")


@dataclass(frozen=True, slots=True)
class Parts:
    context: Context
    state: StorageState
    holds: Holds
    limits: HoldLimits
    controller: ControllerView
    annotator: Annotator


class StorageAssessment(Assessment):
    def __init__(self, pod: Pod, parts: Parts) -> None:
        super().__init__()
        self._pod = pod
        self._parts = parts
        self._state = parts.state
        self._demand = Demand()
        self._capacity: Capacity | None = None
        self._unwritten: list[Claim] = []

    def apply_rules(self, *, starting: bool) -> None:
        """Raises Blocked."""
        self._demand = demand = resolve(self._pod, self._state, Lookup(self))
        self._require_locality()
        grouping = Grouping(demand, self._state, Lookup(self))
        self.conditions += grouping.conditions()
        if starting and demand.pending:
            why = "the extender has just started, and waits for earlier placements to show"
            reason = not_yet("starting", [each.claim for each in demand.pending], why)
            self.conditions.append(Condition(self._state.index.nowhere(), reason, provisional=True))
            self.depends_on.add(STARTED)
        self._require_progress()
        if demand.new_disks:
            room = disks.DiskRoom(demand.new_disks, self._pod.priority, self._state)
            self.conditions += room.conditions
            self.depends_on |= room.topics
        if demand.new:
            self._require_room(grouping.nodes)

    def scores(self) -> Values | None:
        return self._capacity.scores() if self._capacity else None

    def ask(self, verb: Verb) -> list[Awaited]:
        for claim in self._unwritten:
            self._parts.annotator.write_now(claim, self._pod)
            self.retry_on_timer = True  # So that a failure to write reaches the pod's reason.
        # Passing filter just after a write would fail the cycle. preempt has no cycle to fail.
        waiting = self._unwritten if verb is Verb.PREEMPT else ()
        end = self._parts.context.clock() + AT_ONCE
        return [Awaited((CLAIMS.kind, claim.key), end) for claim in waiting]

    def settling(self, contended: Mask) -> list[Awaited]:
        return self._state.ledger.settling(self._demand.needs, contended)

    def hold(self, passed: Mask, verb: Verb) -> None:
        self._parts.holds.release(self._pod)
        if some(passed):
            self._parts.holds.take(self._pod, self._demand, self._capacity, passed, verb)

    def _require_progress(self) -> None:
        limits = self._parts.limits
        for each in self._demand.pending:
            self.one_node_only |= limits.is_suspect(each.name, errored=self._pod.errored)
            if limits.must_rest(each.name):
                why = "the room that was held for it went unused, so other claims go first"
                resting = refusal("stalled", each.claim, why)
                self.conditions.append(Condition(self._state.index.nowhere(), resting))
                self.depends_on.add(rest_over(each.name))

    def _require_locality(self) -> None:
        demand, state, lookup = self._demand, self._state, Lookup(self)
        if claims := [each.claim for each in demand.lvm]:
            self.conditions += locality.storage_node_conditions(claims, state)
        if claims := [each.claim for each in demand.raw]:
            self.conditions += disks.disk_node_conditions(claims, state)
        self.depends_on.add(NODE_STATES)
        for existing in demand.existing:
            self.conditions += locality.existing_volume_conditions(existing, state, lookup)
        for existing in demand.existing_disks:
            self.conditions.append(disks.existing_disk_condition(existing, state, lookup))
        for pending in demand.pending:
            self.conditions += locality.started_volume_conditions(pending.claim, state, lookup)
        for new in demand.new:
            self.conditions += (
                Condition(state.index.only(nodes), why) for nodes, why in new.beside
            )

    def _require_room(self, group: Mask | None) -> None:
        context = self._parts.context
        self._capacity = capacity = Capacity(
            self._demand.new, self._pod.priority, self._state, group
        )
        self.conditions += capacity.conditions()
        self.depends_on.update(capacity.topics())
        since = context.clock() - context.options.hold_timeout
        for volume in filter(self._state.needs_peers, self._demand.new):
            self.conditions.append(capacity.enough_nodes(volume))
            accepted = ~self._state.index.nowhere()
            if not volume.claim.skips_preferences:
                self._require_annotations(volume.claim)
                if group is None:  # A group's nodes are inherited without a check.
                    accepted = self._require_acceptance(volume, capacity.fits)
            self.conditions.append(safe := capacity.peers_are_safe(volume, accepted, since))
            # No signal tells of a charge that has grown old.
            self.retry_on_timer |= some(capacity.fits) and not some(safe.passes)

    def _require_annotations(self, claim: Claim) -> None:
        annotator = self._parts.annotator
        if claim.selected_node or annotator.wanted_on(claim, self._pod) == claim.preferences:
            return
        self._unwritten.append(claim)
        why = "waiting for the pod's affinity and tolerations to be written to the claim"
        if failure := annotator.failures.get(claim.key):
            why += f", which failed: {failure}"
        nowhere = self._state.index.nowhere()
        self.conditions.append(
            Condition(nowhere, refusal("annotations", claim, why), unanswered=True)
        )

    def _require_acceptance(self, volume: NewVolume, fits: Mask) -> Mask:
        claim = volume.claim
        try:
            preferences = self._parts.annotator.wanted_on(claim, self._pod)
            accepted = self._parts.controller.accepts(
                preferences,
                self._pod.namespace,
                WorkLimit(self._parts.context.deferred, self, self._pod.namespace),
            )
        except ValueError as error:
            why = f"its affinity or tolerations annotation is malformed: {error}"
            raise blocked("controller", claim, why) from error
        cause = (
            "by its own reading of the pod's affinity and tolerations; "
            f"to have it ignore them, annotate the claim {SKIP_AFFINITY}=true"
        )
        why = f"HwameiStor's storage controller would not put a replica there, {cause}"
        self.conditions.append(Condition(accepted, refusal("controller", claim, why)))
        enough = np.count_nonzero(fits & accepted) >= volume.replicas
        too_few = f"too few nodes for {volume.replicas} replicas"
        why = f"HwameiStor's storage controller would find {too_few}, {cause}"
        self.conditions.append(Condition(accepted & enough, refusal("controller", claim, why)))
        return accepted
