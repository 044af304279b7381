"""What must be written to a pod's claims before it may pass. A driver's rules fill this in.

A write to a claim fails its pod's scheduling cycle, so these are made while the pod is held back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from extender.engine.nodes import Mask
from extender.pods.volumes.claim_writer import Edit
from extender.pods.volumes.node_preferences import NodePreferences
from extender.pods.volumes.volume import NewVolume


@dataclass(frozen=True, slots=True)
class ReplicaPlacement:
    """New volumes whose driver lets us choose their replicas' nodes. They all get the same."""

    volumes: Sequence[NewVolume]
    count: int
    fixed: Sequence[str]
    """Nodes that must be among the chosen."""
    open: Mask
    """Nodes that may be chosen."""
    chosen: Sequence[str]
    """What the claims say already, if that is still good."""
    edits: Callable[[Sequence[str]], list[Edit]]
    """Gives the writes that record a new choice on the claims."""


@dataclass(slots=True)
class ClaimPatches:
    preferences: NodePreferences
    edits: list[Edit] = field(default_factory=list)
    replicas: ReplicaPlacement | None = None
    provision_first: list[NewVolume] = field(default_factory=list)
    """We select their node ourselves, so that they are made before the pod's other volumes."""
    awaits_first: bool = False
    """Volumes that went first have yet to be made."""
    gives_way: bool = False
    """Another pod that shares a claim has chosen for it, and has its turn."""
