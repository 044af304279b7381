"""HwameiStor behind the driver interface."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Set
from dataclasses import replace

from extender.kube.fields import Json
from extender.pods.cluster.claims import Claim
from extender.pods.drivers.hwameistor import checks, planning, sources, stuck_operations
from extender.pods.drivers.hwameistor.annotator import Annotator
from extender.pods.drivers.hwameistor.controller import ControllerView
from extender.pods.drivers.hwameistor.cycle_state import HwameiStorCycle
from extender.pods.drivers.hwameistor.records import (
    DISK_DRIVER,
    GROUPS,
    LOCAL_VOLUMES,
    LVM_DRIVER,
    MIGRATE_STATE,
    REPLICAS,
)
from extender.pods.drivers.hwameistor.rules import RULES
from extender.pods.drivers.hwameistor.state import HwameiStorState
from extender.pods.framework.findings import Finding
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import NewVolume


class HwameiStor(Driver[HwameiStorCycle]):
    rules = RULES
    placement_kinds = (REPLICAS.kind, GROUPS.kind)

    def __init__(self, storage: Storage) -> None:
        self.state = HwameiStorState(storage)
        self._annotator = Annotator(self.state)
        self._controller = ControllerView(storage.context)

    def owns(self, provisioner: str) -> bool:
        return provisioner in (LVM_DRIVER, DISK_DRIVER)

    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        plan = (
            planning.plan_volume if storage_class.provisioner == LVM_DRIVER else planning.plan_disk
        )
        return plan(claim, storage_class)

    def follow_source(self, volume: NewVolume, lookup: Lookup) -> NewVolume:
        if isinstance(volume, planning.NewLvmVolume) and volume.claim.source:
            return sources.follow_source(volume, self.state, lookup)
        return volume

    def cycle(self, cycle: CycleState) -> HwameiStorCycle:
        return HwameiStorCycle(cycle, self.state, self._controller)

    def objects_of(
        self, handles: Set[str], *, needs_room: bool
    ) -> Mapping[str, Callable[[Json], bool] | None]:
        def is_own_or_migrating(volume: Json) -> bool:
            """A migration holds up the other volumes of its group."""
            metadata = volume["metadata"]
            migrating = metadata.get("annotations", {}).get(MIGRATE_STATE) == "migrateStarted"
            return migrating or metadata["name"] in handles

        replicas = {REPLICAS.kind: lambda replica: replica["spec"]["volumeName"] in handles}
        if needs_room:
            return replicas
        return {**replicas, LOCAL_VOLUMES.kind: is_own_or_migrating, GROUPS.kind: None}

    def detach_from(self, node: str) -> None:
        for name, volume in list(self.state.volumes.items()):
            if volume.published_node == node:
                self.state.volumes.pretend(name, replace(volume, published_node=""))

    def migrating(self) -> Iterable[str]:
        return self.state.migrating[""]

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        return {
            "CRDs": checks.crds(self.state),
            "pods on the default scheduler": checks.stray_pods(self.state),
            "migrations": checks.migrations(self.state),
            "mirrors": checks.mirrors(self.state),
            "thin pools": checks.thin_pools(self.state),
            "volumes": checks.volumes(self.state),
            "stuck migrations": stuck_operations.migrations(self.state),
            "expansions": stuck_operations.expansions(self.state),
        }

    def start(self) -> None:
        self._annotator.start()
