"""local-path and the like, behind the driver interface."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from extender.engine.plugins import NodeFilter
from extender.engine.rules import Stage
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.nodes import CAPACITY_ANNOTATION
from extender.pods.drivers.local_path import checks
from extender.pods.drivers.local_path.pools import LocalPools, pool_kind
from extender.pods.framework.findings import Finding
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.rules import room
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, NewVolume


class LocalPathCycle(NamedTuple):
    common: CycleState
    pools: LocalPools


@room.pool.checked_by(Stage.DATA)
def readable_size(cycle: LocalPathCycle) -> Iterator[NodeFilter]:
    new = (each.claim for each in cycle.common.demand.new)
    if not (claims := [each for each in new if each.storage_class in cycle.pools.classes]):
        return
    by_problem = defaultdict(list)
    for node, problem in cycle.pools.malformed.items():
        by_problem[problem].append(node)
    for problem, nodes in by_problem.items():
        why = f"the node's annotation {CAPACITY_ANNOTATION} is malformed: {problem}"
        yield NodeFilter(~cycle.common.index.only(nodes), refusal(room.pool, claims, why))


class LocalPath(Driver[LocalPathCycle]):
    rules = (readable_size,)
    generic = True

    def __init__(self, storage: Storage) -> None:
        self.pools = LocalPools(storage)

    def owns(self, provisioner: str) -> bool:
        return provisioner in self.pools.provisioners

    def takes(self, name: str) -> bool:
        return name in self.pools.classes

    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        return NewVolume(claim, pool_kind(claim.storage_class), min(claim.size, LARGEST_FIGURE + 1))

    def cycle(self, cycle: CycleState) -> LocalPathCycle:
        return LocalPathCycle(cycle, self.pools)

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        return {
            "node capacity annotations": checks.annotations(self.pools),
            "storage classes": checks.immediate_classes(self.pools),
        }

    def rebuild(self, ahead: Sequence[Driver[Any]]) -> None:
        self.pools.begin(ahead)
