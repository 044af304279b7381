"""What the volume rules found for one pod, and what is reserved for it on that ground."""

import math
from collections.abc import Sequence

import numpy as np

from extender.engine.budget import Awaited
from extender.engine.nodes import UNKNOWN, Mask, Values, some
from extender.engine.plugins import FeasibleNodes, PluginResult, Verb
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.available import Available
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.claim_patches import ClaimPatches
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.preparer import Preparer
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.reservations.records import Answer, AnswerKind
from extender.pods.volumes.storage import Storage


class VolumeResult(PluginResult):
    def __init__(
        self,
        pod: Pod,
        storage: Storage,
        reservations: Reservations,
        preparer: Preparer,
        available: Available,
    ) -> None:
        super().__init__()
        self.proportional = not storage.context.options.packing
        self._pod = pod
        self._storage = storage
        self._reservations = reservations
        self._preparer = preparer
        self._available = available
        self.demand = Demand()
        self.capacity: Capacity | None = None
        self.patches: ClaimPatches | None = None
        self._settling: Sequence[Awaited] = ()

    def adopt(self, cycle: CycleState) -> None:
        """Copy the cycle's findings. Keeping the cycle itself would form a reference loop."""
        self.demand, self.capacity = cycle.demand, cycle.capacity
        self.patches, self._settling = cycle.patches, cycle.settling
        if cycle.patches:
            self.under_way = self._preparer.is_under_way(self._pod, cycle.patches)

    def scores(self) -> Values | None:
        return self.capacity.scores if self.capacity else None

    def settling(self, contended: Mask) -> list[Awaited]:
        return [*self._storage.ledger.settling(self.demand.needs, contended), *self._settling]

    def hold(self, passed: Mask, verb: Verb) -> None:
        if not self._preparer.is_writing(self._pod):  # Else our write could land with no room kept.
            self._reservations.withdraw(self._pod)
        if some(passed) and verb is Verb.FILTER:
            self._reserve(passed)
            self._available.assume(self.demand.matched)
        elif some(passed):
            now = self._storage.context.clock()
            for volume in self.demand.own:
                # Else another pod with this claim is ahead, and its write may be under way.
                if volume.name not in self._storage.ledger.tentative:
                    answer = Answer(AnswerKind.PREEMPTING, volume, passed, given_at=now)
                    self._reservations.answer(self._pod, answer)

    def prepare(self, feasible: FeasibleNodes, verb: Verb) -> None:
        if self.patches:
            self._preparer.prepare(
                self._pod, self.demand, self.capacity, self.patches, feasible, verb
            )

    def _reserve(self, passed: Mask) -> None:
        storage, capacity, best = self._storage, self.capacity, UNKNOWN
        if capacity and np.count_nonzero(passed) > 1:
            best = int(np.where(passed, capacity.scores, -1).argmax())
        for volume in self.demand.own:
            nodes, given_at, likeliest = passed, storage.context.clock(), best
            if capacity and storage.needs_peers(volume) and volume.targets:
                nodes, likeliest = storage.index.only(volume.targets), UNKNOWN
            elif capacity and storage.needs_peers(volume):  # The driver picks them, much later.
                nodes, given_at, likeliest = passed | capacity.by_status, -math.inf, UNKNOWN
            answer = Answer(
                AnswerKind.PASSED, volume, nodes, given_at=given_at, likeliest=likeliest
            )
            self._reservations.answer(self._pod, answer)
