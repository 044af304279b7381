"""The drivers that publish their capacity, behind the driver interface."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from extender.pods.cluster.claims import Claim
from extender.pods.drivers.csi_capacity import checks
from extender.pods.drivers.csi_capacity.quirks import LOCAL_DRIVERS, quirks_of
from extender.pods.drivers.csi_capacity.rules import RULES, CsiCapacityCycle
from extender.pods.drivers.csi_capacity.sources import Copy
from extender.pods.drivers.csi_capacity.state import CsiCapacityState
from extender.pods.framework.findings import Finding
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.stray_pods import stray_pods
from extender.pods.volumes.volume import NewVolume


class CsiCapacity(Driver[CsiCapacityCycle]):
    rules = RULES
    generic = True

    def __init__(self, storage: Storage) -> None:
        self.state = CsiCapacityState(storage)

    def owns(self, provisioner: str) -> bool:
        return provisioner in self.state.provisioners

    def takes(self, name: str) -> bool:
        return name in self.state.pools

    def is_local(self, storage_class: StorageClass) -> bool:
        return storage_class.provisioner in LOCAL_DRIVERS

    def pool_of(self, storage_class: StorageClass) -> object:
        quirks = quirks_of(storage_class)
        return (quirks.pool, quirks.taken(1)) if quirks.pool else super().pool_of(storage_class)

    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        pools = self.state.pools[claim.storage_class]
        quirks = pools.quirks[claim.storage_class]
        return NewVolume(claim, pools.kind, quirks.taken(quirks.size_for(claim)))

    def follow_source(self, volume: NewVolume, lookup: Lookup) -> NewVolume:
        return (
            Copy(volume, self.state, lookup).beside_its_source() if volume.claim.source else volume
        )

    def cycle(self, cycle: CycleState) -> CsiCapacityCycle:
        return CsiCapacityCycle(cycle, self.state)

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        return {
            "published capacity": checks.capacity(self.state),
            "nodes without capacity": checks.silent_nodes(self.state),
            "storage classes": checks.immediate_classes(self.state),
            "shared pools": checks.shared_pools(self.state),
            "pods on the default scheduler": stray_pods(self.state.storage, self.state.pools),
        }

    def rebuild(self, ahead: Sequence[Driver[Any]]) -> None:
        self.state.begin(ahead)
