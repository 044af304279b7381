"""A step of drain, recover or rebalance, as the command records it on each PersistentVolume.

Tenants cannot write there. The running extender keeps the step's room while the record exists, and
a command that was interrupted resumes from it.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from extender.pods.cluster.pod import ANNOTATION_PREFIX

MOVES = f"{ANNOTATION_PREFIX}moves"
"""On a PersistentVolume: a JSON list of steps, since each replica of a mirror can have one."""
BEFORE_DRAIN = f"{ANNOTATION_PREFIX}before-drain"
"""On a Node: its cordon and evictor label as they were, for --cancel to put back."""

Amount = Annotated[int, Meta(ge=0, le=2**52)]
Action = Literal["evict", "fail-over", "migrate", "rebuild", "make-room"]


class StepPod(Struct, frozen=True, rename="camel"):
    pod: str
    uid: str
    owner: str
    """The UID of its controller."""
    ready_members: int = 0
    """How many of that controller's pods must be Ready for the step to be over."""


class StepVolume(Struct, frozen=True, rename="camel"):
    volume: str
    """The PersistentVolume's name."""
    claim: str
    claim_uid: str
    handle: str
    size: Amount
    resource: str = ""
    """The pool that it will take room from, as the ledger names it."""
    slots: tuple[str, ...] = ()
    batch: str = ""
    """Volumes with the same batch go in one migration."""
    spare: bool = False
    """The driver wants its size free on the target once more, to accept a later batch."""


class Step(Struct, frozen=True, rename="camel"):
    command: Literal["drain", "recover", "rebalance"]
    action: Action
    source: str
    target: str
    """For an eviction, only the node that kube-scheduler is expected to choose."""
    pods: tuple[StepPod, ...] = ()
    """Those to be stopped."""
    volumes: tuple[StepVolume, ...] = ()
    requests: dict[str, Amount] = {}
    """What to keep free on the target for the pods of these volumes."""
    started: bool = False

    @property
    def identity(self) -> tuple[str, ...]:
        """The same in every plan that has this step."""
        if not self.volumes:
            return (self.action, self.source, *(each.pod for each in self.pods))
        target = "" if self.action == "fail-over" else self.target
        return (self.action, self.source, target, *sorted(v.volume for v in self.volumes))


def read_steps(text: str) -> tuple[Step, ...]:
    """A malformed record is no record: it must not stop the volume's pod from being placed."""
    try:
        return msgspec.json.decode(text, type=tuple[Step, ...]) if text else ()
    except (msgspec.DecodeError, RecursionError):
        return ()
