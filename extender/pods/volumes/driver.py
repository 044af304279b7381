"""What a storage driver tells the rest of the extender."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from extender.pods.claims import Claim
from extender.pods.findings import Finding
from extender.pods.plugin import Lookup
from extender.pods.rules import Rule
from extender.pods.volumes.records import StorageClass
from extender.pods.volumes.volume import NewVolume

if TYPE_CHECKING:
    from extender.pods.volumes.case import VolumeCase

DriverCase = TypeVar("DriverCase")


class Driver(ABC, Generic[DriverCase]):
    """It is made from the Storage, and its constructor does three things there:

    - `context.cache.watch` for each kind that it reads;
    - `report`, from then on, to say how much room is where;
    - `follow`, to say which volumes are already made.
    """

    rules: Sequence[Rule[DriverCase]] = ()
    """Beyond those for any driver. They apply to the pods that have a volume of this one."""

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

    def case(self, case: "VolumeCase") -> DriverCase:
        """What its rules are given."""
        return cast(DriverCase, case)

    def detach_from(self, node: str) -> None:
        """Pretend that the node's pods have stopped."""

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        """For doctor, by the name of the check."""
        return {}

    def rebuild(self, ahead: Sequence["Driver[Any]"], *, inspecting: bool) -> None:
        """The caches are filled, for `serve` or for one look. Those `ahead` get claims first."""

    def start(self) -> None:
        """The caches are filled and we lead, for the first time or again."""

    def tick(self) -> None:
        """Time has passed."""
