"""A read-only copy of the extender's view, and the installation that it belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass

from extender.advice.installations import Installation
from extender.kube.client import KubeClient
from extender.pods.scheduling.service import PodService

UNSEEN_HOLDS = (
    "Not counted: space reserved for pods that are being placed right now, "
    "until their claims name a node."
)


@dataclass(slots=True)
class Progress:
    text: str = "reading the cluster"
    """What a command is doing, for someone who has waited a while."""


@dataclass(frozen=True, slots=True)
class Inspection:
    client: KubeClient
    namespace: str
    service: PodService
    progress: Progress
    installations: Sequence[Installation] = ()
    """The main one first."""
    hidden: str = ""
    """Why there may be some that we cannot see."""

    @property
    def in_use(self) -> Sequence[Installation]:
        """Leaves out any that were scaled to 0 in favour of another."""
        return [each for each in self.installations if each.replicas] or self.installations[:1]

    async def fill(self) -> None:
        """List every kind, once."""
        self.progress.text = Progress().text
        await self.service.context.cache.fill_once()
        self.service.volumes.rebuild()
