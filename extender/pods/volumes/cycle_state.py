"""One pod's volumes, as the rules see them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from extender.engine.budget import Awaited
from extender.engine.nodes import Mask
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult
from extender.engine.rules import Rule
from extender.engine.signals import Topic
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.claim_patches import ClaimPatches
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.node_preferences import node_preferences
from extender.pods.volumes.reasons import not_yet
from extender.pods.volumes.reservations.claims import Reservations
from extender.pods.volumes.storage import Storage


class CycleState:
    def __init__(
        self,
        pod: Pod,
        demand: Demand,
        result: PluginResult,
        storage: Storage,
        reservations: Reservations,
        offered: Mask | None,
    ) -> None:
        """bind offers no nodes."""
        self.pod = pod
        self.demand = demand
        self.result = result
        self.lookup = Lookup(result)
        self.storage = storage
        self.context = storage.context
        self.index = storage.index
        self.reservations = reservations
        self.binding = offered is None
        self.offered = storage.index.nowhere() if offered is None else offered
        self.replicas_within: Mask | None = None
        """A rule before the stage ROOM may confine the new volumes' replicas to some nodes."""
        self.settling: list[Awaited] = []
        """Beyond the reservations: what may settle a provisional filter within moments."""
        self.patches: ClaimPatches | None = None

    @cached_property
    def capacity(self) -> Capacity | None:
        """For the new volumes that share their pools' bytes."""
        volumes = [each for each in self.demand.new if not each.pool.whole_disks]
        if not volumes:
            return None
        return Capacity(volumes, self.pod.priority, self.storage, self.replicas_within)

    @cached_property
    def work(self) -> WorkLimit:
        return self.context.work_for(self.pod, self.result)

    def prepare(self) -> ClaimPatches:
        """For a rule to add to. Nothing in it may keep this state. Raises Blocked."""
        if not self.patches:
            self.patches = ClaimPatches(node_preferences(self.pod, self.storage, self.result))
        return self.patches

    def until_prepared(
        self, rule: Rule[Any], claims: Sequence[Claim], why: str, ready: Sequence[str] = ()
    ) -> NodeFilter:
        """`ready` is the nodes for which that is done already."""
        writer, uses = self.storage.writer, self.pod.claims
        if failure := next(filter(None, (writer.failure(use.key) for use in uses)), ""):
            why += f", which failed: {failure}"
        passes = self.index.only(() if any(writer.is_writing(use.key) for use in uses) else ready)
        return NodeFilter(passes, not_yet(rule, claims, why), FilterKind.UNPREPARED)

    def wake_on(self, *topics: Topic) -> None:
        """For what a rule reads other than through `lookup`."""
        self.result.depends_on.update(topics)

    def everywhere(self, passes: bool | np.bool_) -> Mask:
        return np.full(len(self.index), passes)
