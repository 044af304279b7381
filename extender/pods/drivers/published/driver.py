"""The drivers that publish their capacity, behind the driver interface."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from extender.pods.claims import Claim
from extender.pods.drivers.published import checks, habits, sources
from extender.pods.drivers.published.rules import RULES, PublishedCase
from extender.pods.drivers.published.state import PublishedState
from extender.pods.findings import Finding
from extender.pods.plugin import Lookup
from extender.pods.volumes.case import VolumeCase
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.storage import Storage
from extender.pods.volumes.volume import LARGEST_FIGURE, NewVolume


class Published(Driver[PublishedCase]):
    rules = RULES
    generic = True

    def __init__(self, storage: Storage) -> None:
        self.state = PublishedState(storage)

    def owns(self, provisioner: str) -> bool:
        return provisioner in self.state.provisioners

    def takes(self, name: str) -> bool:
        return name in self.state.pools

    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        size = habits.size_for(claim, storage_class)
        taken = 0 if habits.is_thin(storage_class) else min(size, LARGEST_FIGURE + 1)
        return NewVolume(claim, self.state.pools[claim.storage_class].kind, taken)

    def follow_source(self, volume: NewVolume, lookup: Lookup) -> NewVolume:
        return sources.follow_source(volume, self.state, lookup) if volume.claim.source else volume

    def case(self, case: VolumeCase) -> PublishedCase:
        return PublishedCase(case, self.state)

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        return {
            "published capacity": checks.capacity(self.state),
            "shared pools": checks.shared_pools(self.state),
            "pods on the default scheduler": checks.stray_pods(self.state),
        }

    def rebuild(self, ahead: Sequence[Driver[Any]], *, inspecting: bool) -> None:
        self.state.begin(lambda name: any(each.owns(name) for each in ahead), trusting=inspecting)
