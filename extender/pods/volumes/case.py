"""One pod's volumes, as the rules see them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from extender.engine.budget import Awaited
from extender.engine.nodes import Mask
from extender.engine.plugins import Assessment, Verb
from extender.engine.signals import Topic
from extender.pods.deferred import WorkLimit
from extender.pods.plugin import Lookup
from extender.pods.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.hold_limits import HoldLimits
from extender.pods.volumes.storage import Storage

Request = Callable[[Verb], list[Awaited]]


class VolumeCase:
    def __init__(
        self,
        pod: Pod,
        demand: Demand,
        assessment: Assessment,
        storage: Storage,
        hold_limits: HoldLimits,
        *,
        starting: bool,
    ) -> None:
        self.pod = pod
        self.demand = demand
        self.assessment = assessment
        self.lookup = Lookup(assessment)
        self.storage = storage
        self.context = storage.context
        self.index = storage.index
        self.hold_limits = hold_limits
        self.starting = starting
        self.replicas_within: Mask | None = None
        """A rule before the stage ROOM may confine the new volumes' replicas to some nodes."""
        self.requests: list[Request] = []
        """What a verb is to start for the unanswered conditions. They must not keep the case."""

    @cached_property
    def capacity(self) -> Capacity | None:
        """For the new volumes that share their pools' bytes."""
        volumes = [each for each in self.demand.new if not each.pool.whole_disks]
        if not volumes:
            return None
        return Capacity(volumes, self.pod.priority, self.storage, self.replicas_within)

    @cached_property
    def work(self) -> WorkLimit:
        return WorkLimit(self.context.deferred, self.assessment, self.pod.namespace)

    def wake_on(self, *topics: Topic) -> None:
        """For what a rule reads other than through `lookup`."""
        self.assessment.depends_on.update(topics)

    def everywhere(self, passes: bool | np.bool_) -> Mask:
        return np.full(len(self.index), passes)
