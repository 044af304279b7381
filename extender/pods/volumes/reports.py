"""Tells the operator of pinned and stalled claims, in Events and metrics."""

from prometheus_client import Gauge

from extender.kube.events import Notice
from extender.kube.resources import CLAIMS
from extender.pods.volumes.charges import Charges
from extender.pods.volumes.holds import Holds
from extender.pods.volumes.pinned import Pinned, pinned_claims
from extender.pods.volumes.storage import Storage

PINNED_CHECK_INTERVAL = 30.0
STALL_CHECK_INTERVAL = 1.0
STALLS_A_SECOND = 500


class Reports:
    def __init__(self, storage: Storage, charges: Charges, holds: Holds) -> None:
        self._context = storage.context
        self._storage = storage
        self._charges = charges
        self._holds = holds
        self._next_pinned_check = self._next_stall_check = 0.0
        self._pinned: set[str] = set()
        Gauge(
            "extender_pinned_claims",
            "Pending claims whose selected node is full, cordoned or missing.",
            registry=self._context.metrics,
        ).set_function(lambda: len(self.pinned_claims()))
        Gauge(
            "extender_stalled_claims",
            "Claims for which no room is kept, since they cannot fit or make no progress.",
            registry=self._context.metrics,
        ).set_function(lambda: len(self.stalls()))

    def stalls(self) -> list[Notice]:
        return [*self._charges.stalls(), *self._holds.stalls()]

    def pinned_claims(self) -> list[Pinned]:
        return list(pinned_claims(self._storage, self._charges))

    def tick(self) -> None:
        now = self._context.clock()
        if self._context.acting and now >= self._next_stall_check:
            self._report_stalls(now)
        if self._context.acting and now >= self._next_pinned_check:
            self._report_pinned(now)

    def _report_stalls(self, now: float) -> None:
        """For as long as they last: Events expire, and doctor reads them."""
        stalls = self.stalls()
        self._next_stall_check = now + max(STALL_CHECK_INTERVAL, len(stalls) / STALLS_A_SECOND)
        for stall in (*stalls, *self._charges.late_replicas()):
            self._context.events.warn(stall)

    def _report_pinned(self, now: float) -> None:
        self._next_pinned_check = now + PINNED_CHECK_INTERVAL
        pinned = self.pinned_claims()
        for each in pinned:
            if each.claim.uid in self._pinned:  # Seen twice, so not just a late status.
                message = f"The {each.message}. To free it: {each.fix}"
                self._context.events.warn(
                    Notice(CLAIMS, each.claim.key, each.claim.uid, "ClaimPinned", message)
                )
        self._pinned = {each.claim.uid for each in pinned}
