"""Tells the operator of pinned and stalled claims, in Events and metrics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from extender.kube.events import Notice
from extender.kube.quantity import format_bytes
from extender.kube.resources import CLAIMS
from extender.pods.cluster.claims import SELECTED_NODE, Claim
from extender.pods.framework.findings import kubectl
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.phases import PATIENCE, peers_due
from extender.pods.volumes.reservations.records import ClaimRecord, Stall
from extender.pods.volumes.storage import Storage

PINNED_CHECK_INTERVAL = 30.0
STALL_CHECK_INTERVAL = 1.0
STALLS_A_SECOND = 500

RELEASED = "PromiseEnded"
STALLED = "ProvisioningStalled"


@dataclass(frozen=True, slots=True)
class Pinned:
    """A Pending claim whose selected node cannot take it. It stays until someone frees it."""

    claim: Claim
    cause: str

    @property
    def message(self) -> str:
        claim = self.claim
        return f"claim {claim.key} is pinned to node {claim.selected_node}, which is {self.cause}"

    @property
    def fix(self) -> str:
        namespace, _, name = self.claim.key.partition("/")
        return kubectl("annotate", "-n", namespace, "pvc", name, f"{SELECTED_NODE}-")


class Reports:
    def __init__(self, storage: Storage, reservations: Reservations) -> None:
        self._context = context = storage.context
        self._storage = storage
        self._records = reservations.records
        self._pinned: set[str] = set()
        reservations.on_stall = self._on_stall
        context.gauge(
            "extender_pinned_claims",
            "Pending claims whose selected node is full, cordoned or missing.",
            lambda: len(self.pinned_claims()),
        )
        context.gauge(
            "extender_stalled_claims",
            "Claims that cannot fit on their node, or make no progress.",
            lambda: len(self._stalls()),
        )

    def start(self) -> None:
        self._context.deadlines.after(self._report_stalls, 0, self._report_stalls)
        self._context.deadlines.every(PINNED_CHECK_INTERVAL, self._report_pinned)

    def pinned_claims(self) -> list[Pinned]:
        found = []
        for record in self._records.values():
            planned, name = record.planned, record.selected_node
            if not planned or record.placed or record.closes_at < math.inf:
                continue
            if not (node := self._context.nodes.get(name)):
                found.append(Pinned(planned.claim, "missing"))
            elif node.cordoned:
                found.append(Pinned(planned.claim, "cordoned"))
            elif not self._storage.has_room_for(planned.name, planned, name):
                found.append(Pinned(planned.claim, "full, or has no Ready storage of that kind"))
        return found

    def _on_stall(self, record: ClaimRecord) -> None:
        # A claim may be seen before its node's pools, so that one waits for the next round.
        if record.stall is not Stall.TOO_LARGE and (notice := self._stall_of(record)):
            self._context.events.warn(notice)

    def _stalls(self) -> list[Notice]:
        return list(filter(None, map(self._stall_of, self._records.values())))

    def _stall_of(self, record: ClaimRecord) -> Notice | None:
        claim, node, limit = record.claim, record.selected_node, f"{PATIENCE} holdTimeouts"
        if record.stall and not node and record.placed and record.placed.not_provisioned:
            resource = self._storage.resource_of(record.name)
            why = "No room is kept for this volume: it was not made in time, and no claim awaits it"
            return Notice(resource, record.name, record.placed.not_provisioned.uid, RELEASED, why)
        if not claim:
            return None
        match record.stall:
            case Stall.SLOW:
                why = f"No volume was made on {node} within {limit}. Its room is kept"
                return Notice(CLAIMS, claim.key, claim.uid, STALLED, why)
            case Stall.TOO_LARGE:
                why = f"{node} has no pool or disk for {format_bytes(claim.size)}"
            case Stall.UNWANTED:
                why = f"no volume was made on {node} within {limit}"
            case Stall.VICTIMS_STAY:
                nominated = (
                    each.nodes[0] for each in record.destinations.values() if each.nominated_at
                )
                why = f"the pods that were evicted for it have not left {max(nominated)}"
            case Stall.POD_STUCK:
                why = f"its pod could not run beside its other volumes within {limit}"
            case None:
                reservation = self._storage.ledger.reservations.get(record.name)
                settled = node or (reservation and reservation.nodes)
                if settled or not (record.allowance and record.allowance.exhausted):
                    return None
                why = "kube-scheduler gave it no node within holdTimeout; its pod's Events say why"
        message = f"No room is kept for this claim: {why}"
        return Notice(CLAIMS, claim.key, claim.uid, RELEASED, message, dedupe_key=why)

    def _late_replicas(self) -> Iterator[Notice]:
        now, storage = self._context.clock(), self._storage
        for record in self._records.values():
            planned, reservation = record.planned, storage.ledger.reservations.get(record.name)
            due = peers_due(record, storage) <= now
            if planned and reservation and due and storage.needs_peers(planned):
                message = (
                    "The driver has not named the nodes for this claim's replicas. Room is kept "
                    f"only on {', '.join(reservation.nodes)}; check the driver's controller."
                )
                claim = planned.claim
                yield Notice(CLAIMS, claim.key, claim.uid, "ReplicaHoldExpired", message)

    def _report_stalls(self) -> None:
        """For as long as they last: Events expire, and doctor reads them."""
        pause = max(STALL_CHECK_INTERVAL, len(self._records) / STALLS_A_SECOND)
        self._context.deadlines.after(self._report_stalls, pause, self._report_stalls)
        for notice in (*self._stalls(), *self._late_replicas()):
            self._context.events.warn(notice)

    def _report_pinned(self) -> None:
        pinned = self.pinned_claims()
        for each in pinned:
            if each.claim.uid in self._pinned:  # Seen twice, so not just a late status.
                message = f"The {each.message}. To free it: {each.fix}"
                self._context.warn(each.claim, "ClaimPinned", message)
        self._pinned = {each.claim.uid for each in pinned}
