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

    def is_local(self, storage_class: StorageClass) -> bool:
        """Whether a volume of the class can be used only on the nodes that store it."""
        return True

    def pool_of(self, storage_class: StorageClass) -> object:
        """Equal for the classes of one provisioner that draw on the same pools."""
        parameters = storage_class.parameters.items()
        return {k: v for k, v in parameters if not k.lower().endswith("fstype")}

    @abstractmethod
    def plan(self, claim: Claim, storage_class: StorageClass) -> NewVolume:
        """Raises Blocked if it would refuse the class or the size."""

    def follow_source(self, volume: NewVolume, lookup: Lookup) -> NewVolume:
        """The volume as its snapshot or clone source shapes it. Raises Blocked."""
        return volume
