"""What a storage driver tells the rest of the extender."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence, Set
from typing import Any, Generic, TypeVar, cast

from extender.engine.rules import Rule
from extender.kube.fields import Json
from extender.pods.framework.findings import Finding
from extender.pods.volumes.cycle_state import CycleState
from extender.pods.volumes.provisioner import Provisioner

DriverCycle = TypeVar("DriverCycle")


class Driver(Provisioner, Generic[DriverCycle]):
    """It is made from the Storage, and its constructor does three things there:

    - `context.cache.watch` for each kind that it reads;
    - `report`, from then on, to say how much room is where;
    - `follow`, to say which volumes are already made.
    """

    rules: Sequence[Rule[DriverCycle]] = ()
    """Beyond those for any driver. They apply to the pods that have a volume of this one."""
    placement_kinds: Sequence[str] = ()
    """Kinds that only its rules read. A command that judges no claim need not list them."""

    def cycle(self, cycle: CycleState) -> DriverCycle:
        """What its rules are given."""
        return cast(DriverCycle, cycle)

    def objects_of(
        self, handles: Set[str], *, needs_room: bool
    ) -> Mapping[str, Callable[[Json], bool] | None]:
        """By kind: which objects it takes to judge a pod that has these existing volumes.

        None stands for none of them, and a kind that is left out for all.
        """
        return {}

    def detach_from(self, node: str) -> None:
        """Pretend that the node's pods have stopped."""

    def migrating(self) -> Iterable[str]:
        """The names of the volumes that it is moving to another node."""
        return ()

    def checks(self) -> Mapping[str, AsyncIterator[Finding]]:
        """For doctor, by the name of the check."""
        return {}

    def rebuild(self, ahead: Sequence["Driver[Any]"]) -> None:
        """The caches are filled, for `serve` or for one look. Those `ahead` get claims first."""

    def start(self) -> None:
        """The caches are filled and we lead, for the first time or again."""
