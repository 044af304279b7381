"""What the volume rules found for one pod, and what is promised to it on that ground."""

from collections.abc import Sequence
from dataclasses import dataclass

from extender.engine.budget import Awaited
from extender.engine.ledger import Ledger
from extender.engine.nodes import Mask, Values, some
from extender.engine.plugins import Assessment, Outlook, Verb
from extender.pods.pod import Pod
from extender.pods.volumes.arrivals import Arrivals
from extender.pods.volumes.available import Available
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.holds import Holds
from extender.pods.volumes.preparation import Preparation
from extender.pods.volumes.preparer import Preparer


@dataclass(frozen=True, slots=True)
class Keepers:
    ledger: Ledger
    holds: Holds
    preparer: Preparer
    arrivals: Arrivals
    available: Available


class VolumeAssessment(Assessment):
    proportional = True

    def __init__(self, pod: Pod, keepers: Keepers) -> None:
        super().__init__()
        self._pod = pod
        self._keepers = keepers
        self.demand = Demand()
        self.capacity: Capacity | None = None
        self.preparation: Preparation | None = None
        self._settling: Sequence[Awaited] = ()

    def adopt(self, case: VolumeCase) -> None:
        """The case refers to this, so keeping it whole would make work for the collector."""
        self.demand, self.capacity = case.demand, case.capacity
        self.preparation, self._settling = case.preparation, case.settling
        if case.preparation:
            self.under_way = self._keepers.preparer.is_under_way(self._pod, case.preparation)

    def scores(self) -> Values | None:
        return self.capacity.scores if self.capacity else None

    def settling(self, contended: Mask) -> list[Awaited]:
        return [*self._keepers.ledger.settling(self.demand.needs, contended), *self._settling]

    def hold(self, passed: Mask, verb: Verb) -> None:
        keepers, pod = self._keepers, self._pod
        if not keepers.preparer.is_writing(pod):  # Else a node that we select could land unheld.
            keepers.preparer.release(pod)
        if some(passed):
            keepers.holds.take(pod, self.demand, self.capacity, passed, verb)
        if verb is Verb.FILTER:
            keepers.arrivals.expect(pod, self.demand, passed)
            keepers.available.take(self.demand.matched if some(passed) else {})

    def prepare(self, outlook: Outlook, verb: Verb) -> None:
        if self.preparation:
            self._keepers.arrivals.forget(self._pod.uid)
            self._keepers.preparer.prepare(
                self._pod, self.demand, self.capacity, self.preparation, outlook, verb
            )
