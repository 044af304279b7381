"""What a new leader assumes about the pods that the previous one may have passed.

kube-scheduler's write to a claim can be queued, or sit in an admission webhook, for many seconds.
So each waiting pod counts as in flight until its claims get a node, it is refused, or it is
filtered again. New claims also wait out a quiet period, for the pods that were deleted meanwhile.
"""

import math

from extender.engine.nodes import Mask, some
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.demand import Demand, Planner
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.records import Answer, AnswerKind
from extender.pods.volumes.storage import Storage

QUIET_PERIOD_OVER = ("storage", "quiet period")


class Handover:
    def __init__(self, storage: Storage, planner: Planner, reservations: Reservations) -> None:
        self._context = storage.context
        self._storage = storage
        self._planner = planner
        self._reservations = reservations
        self._ends_by = -math.inf
        self._selected: set[str] = set()
        """The claims that have prolonged the quiet period. Each does so once."""
        storage.claims.subscribe(self._on_claim)
        storage.context.pods.subscribe(self._on_pod)

    def start(self) -> None:
        context = self._context
        self._ends_by = context.clock() + context.options.hold_timeout
        self._prolong_quiet_period()
        in_flight, masks = [], dict[bytes, Mask]()
        for pod in filter(self._may_be_in_flight, context.pods):
            with context.guard(pod):
                if found := self._where_it_may_go(pod):
                    demand, nodes = found
                    in_flight.append((pod, demand, masks.setdefault(nodes.tobytes(), nodes)))
        for pod, demand, nodes in in_flight:  # Only now, or each would be judged against the rest.
            with context.guard(pod):
                self._inherit(pod, demand, nodes)

    def filtered(self, pod: Pod, *, parked: bool) -> None:
        if self._context.assumed.basis_of(pod) is Basis.INHERITED:
            self._reservations.withdraw(pod, AnswerKind.INHERITED)
            # It may wait for pods that are behind it in kube-scheduler's queue. They must not pass.
            if parked:
                self._prolong_quiet_period()

    def _may_be_in_flight(self, pod: Pod) -> bool:
        ours = pod.waiting and self._context.is_ours(pod)
        unknown = ours and not self._context.assumed.basis_of(pod)
        return unknown and bool(pod.claims) and not pod.spec.gates

    def _prolong_quiet_period(self) -> None:
        context = self._context
        ends = min(context.clock() + context.options.startup_quiet, self._ends_by)
        if ends > context.clock():
            self._reservations.in_quiet_period = True
            context.deadlines.at(QUIET_PERIOD_OVER, ends, self._end_quiet_period)

    def _end_quiet_period(self) -> None:
        self._reservations.in_quiet_period = False
        self._selected.clear()
        self._context.signals.emit(QUIET_PERIOD_OVER)

    def _where_it_may_go(self, pod: Pod) -> tuple[Demand, Mask] | None:
        storage, scratch = self._storage, PluginResult()
        assumed = self._context.assumed.get(pod.uid)
        pinned_to = assumed.pinned_to if assumed else ()
        nodes = storage.index.only(pinned_to) if pinned_to else storage.index.known()
        try:
            demand = self._planner.demand(pod, scratch, nodes)
        except Blocked:
            return None
        unplaced = [each for each in demand.new if not each.claim.selected_node]
        for each in unplaced:
            limits = storage.largest_volume[each.pool.resource].values
            nodes &= (limits > 0) & (limits >= each.size)
            nodes &= storage.index.only(each.targets) if each.targets else True
        if pod.unschedulable and not (assumed and assumed.provisioning):
            # It was refused, and may stay so. It has passed since only if it could pass now.
            if not (unplaced or demand.matched):
                return None
            if pooled := [each for each in unplaced if not each.pool.whole_disks]:
                nodes &= Capacity(pooled, pod.priority, storage).after_tentative
            nodes &= self._feasible(pod, scratch) if some(nodes) else False
        return (demand, nodes) if some(nodes) else None

    def _feasible(self, pod: Pod, scratch: PluginResult) -> Mask:
        context = self._context
        try:
            return context.model.feasible(pod, context.work_for(pod, scratch))
        except Blocked:
            return context.index.known()

    def _inherit(self, pod: Pod, demand: Demand, nodes: Mask) -> None:
        storage, assumed = self._storage, self._context.assumed
        unplaced = [each for each in demand.own if not each.claim.selected_node]
        for each in unplaced:
            possible = nodes
            if storage.needs_peers(each) and each.targets:
                possible = storage.index.only(each.targets)
            elif storage.needs_peers(each):
                possible = nodes | Capacity([each], 0, storage).by_status
            self._reservations.answer(pod, Answer(AnswerKind.INHERITED, each, possible))
        self._planner.available.assume(demand.matched)
        half_placed = unplaced and any(claim.selected_node for claim in demand.claims)
        entry = assumed.get(pod.uid)
        kept = half_placed and entry and entry.node
        assumed.assume(pod, Basis.KEPT if kept else Basis.INHERITED, nodes)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        """A failed attempt that shows only now came after whatever the previous leader passed."""
        if not (old and new and (new.unschedulable or new.errored)):
            return
        if (old.unschedulable, old.errored) != (new.unschedulable, new.errored):
            self._reservations.withdraw(new, AnswerKind.INHERITED)
            if new.unschedulable and self._context.assumed.basis_of(new) is Basis.INHERITED:
                self._context.assumed.forget(new)

    def _on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        selected = old and new and new.selected_node and not old.selected_node
        first = self._reservations.in_quiet_period and selected and key not in self._selected
        if new and first and new.future_volume in self._storage.ledger.reservations:
            self._selected.add(key)
            self._prolong_quiet_period()
