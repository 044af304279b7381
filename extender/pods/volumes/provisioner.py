"""The part of a storage driver that says which volume a claim would become."""

from abc import ABC, abstractmethod

from extender.pods.cluster.claims import Claim
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.volume import NewVolume


class Provisioner(ABC):
    generic = False
    """It gets only what no other driver owns."""

    @abstractmethod
    def owns(self, provisioner: str) -> bool:
        """Whether the claims of that CSI driver are this one's."""

    def takes(self, name: str) -> bool:
        """Whether it plans the new claims of this StorageClass of a provisioner that it owns."""
        return True

    @abstractmethod
    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        """Raises Blocked if it would refuse the class or the size."""

    def follow_source(self, volume: NewVolume, lookup: Lookup) -> NewVolume:
        """The volume as its snapshot or clone source shapes it. Raises Blocked."""
        return volume
