"""All that a claim's reservation depends on, and what comes of it."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from extender.engine.ledger import Amounts, Reservation
from extender.engine.nodes import UNKNOWN, Mask
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.reservations.allowance import Allowance
from extender.pods.volumes.volume import NewVolume, PlacedVolume


class AnswerKind(enum.Enum):
    PASSED = enum.auto()
    """filter passed the pod. It ends when the claim gets a node."""
    INHERITED = enum.auto()
    """The previous leader may have passed the pod. It also ends when the pod is refused."""
    PREEMPTING = enum.auto()
    """preempt kept these nodes. It ends when the pod is nominated."""
    PREPARING = enum.auto()
    """We chose the nodes, and write to the pod's claims. It ends when the pod comes back."""


class Answer(Struct, frozen=True):
    """What we last told kube-scheduler of a pod with this claim."""

    kind: AnswerKind
    volume: NewVolume
    nodes: Mask
    pods: frozenset[str] = frozenset()
    """The UIDs of those that may still act on it. Several can share a claim."""
    expires: float = math.inf
    given_at: float = -math.inf
    """Left unset if the outcome takes too long for a verb to wait for."""
    likeliest: int = UNKNOWN


class Destination(Struct, frozen=True):
    """Where a waiting pod is nominated, or where its other volumes pin it."""

    pod: Pod
    nodes: tuple[str, ...]
    volumes: Mapping[str, NewVolume]
    """By name: all of the pod's that have no node yet."""
    nominated_at: float | None
    """None if it is pinned there, and not nominated."""

    @property
    def needs(self) -> dict[str, Amounts]:
        return {name: volume.amounts for name, volume in self.volumes.items()}


class Stall(enum.Enum):
    """Why a claim makes no progress."""

    TOO_LARGE = enum.auto()
    """Its node has no pool or disk of its size."""
    UNWANTED = enum.auto()
    """Its volume has not come in time, and no pod waits for it or it cannot be made."""
    SLOW = enum.auto()
    """Its volume has not come in time. A pod waits for it, so it keeps its room."""
    VICTIMS_STAY = enum.auto()
    """Its pod has been nominated for too long."""
    POD_STUCK = enum.auto()
    """Its pod is pinned to a node, and has never passed there."""


class Outcome(Struct, frozen=True):
    reservation: Reservation | None = None
    stall: Stall | None = None
    depends_on: tuple[str, ...] = ()
    """The nodes whose reports can change it."""
    valid_until: float = math.inf
    """The first moment at which time alone can change the outcome."""


@dataclass(slots=True)
class ClaimRecord:
    """It lasts until the claim has its volume or is deleted, and that volume is made."""

    name: str
    """The name that the claim's volume has or will have, and its key in the ledger."""

    # From the cluster.
    claim: Claim | None = None
    planned: NewVolume | None = None
    """What the driver would make, while the claim names a node."""
    placed: PlacedVolume | None = None
    destinations: dict[str, Destination] = field(default_factory=dict)
    """By the UID of the pod."""

    # From our own answers.
    answer: Answer | None = None
    allowance: Allowance | None = None
    approved: bool = False
    """We passed its pod, so a node that it has was not named by hand."""

    # Moments.
    settled_at: float = math.inf
    """When it first had a node or was pinned to one. Only our own approval renews it."""
    unwanted_since: float = math.inf
    """Since when no pod has used it, or the driver could not make it. Infinite while wanted."""
    closes_at: float = math.inf
    """The claim is bound or deleted. Its volume may still be on its way to us until then."""

    stall: Stall | None = None
    """That of its last outcome."""

    @property
    def selected_node(self) -> str:
        return self.claim.selected_node if self.claim else ""
