"""Touches a claim that has lost its selected node, so that kube-scheduler tries its pod again.

It retries when the node is removed, but can do so before its own cache has the change. Its own
filter then refuses the pod, and only another write to the claim ends that.
"""

from datetime import UTC, datetime
from functools import partial

from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import WAKE_ANNOTATION
from extender.pods.volumes.claim_writer import Changes, Edit
from extender.pods.volumes.demand import Planner
from extender.pods.volumes.storage import Storage

PAUSE = 2.0
"""Longer than kube-scheduler's first backoff, so that most such pods have passed by then."""


class FreedClaims:
    def __init__(self, storage: Storage, planner: Planner) -> None:
        self._storage = storage
        self._planner = planner
        self._context = storage.context
        storage.claims.subscribe(self._on_claim)

    def _on_claim(self, key: str, old: Claim | None, new: Claim | None) -> None:
        if old and new and old.selected_node and not new.selected_node and self._context.acting:
            touch = partial(self._storage.writer.later, "touch", Edit(key, self._touch))
            self._context.deadlines.after(("freed claim", key), PAUSE, touch)

    def _touch(self, claim: Claim) -> Changes:
        storage, ours = self._storage, self._planner.driver_of_class(claim.storage_class)
        moving = claim.selected_node or claim.future_volume in storage.ledger.tentative
        if not ours or moving or claim.volume_name or not storage.users.is_awaited(claim.key):
            return {}
        return {WAKE_ANNOTATION: datetime.now(UTC).isoformat()}
