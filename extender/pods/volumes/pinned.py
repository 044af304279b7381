"""Pending claims whose selected node cannot take them. They stay there until someone frees them."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from extender.pods.claims import SELECTED_NODE, Claim
from extender.pods.volumes.charges import Charges
from extender.pods.volumes.storage import Storage


@dataclass(frozen=True, slots=True)
class Pinned:
    claim: Claim
    cause: str

    @property
    def message(self) -> str:
        claim = self.claim
        return f"claim {claim.key} is pinned to node {claim.selected_node}, which is {self.cause}"

    @property
    def fix(self) -> str:
        namespace, _, name = self.claim.key.partition("/")
        return shlex.join(
            ["kubectl", "annotate", "-n", namespace, "pvc", name, f"{SELECTED_NODE}-"]
        )


def pinned_claims(storage: Storage, charges: Charges) -> Iterator[Pinned]:
    for planned in charges.awaiting_volumes():
        name = planned.claim.selected_node
        if not (node := storage.context.nodes.get(name)):
            yield Pinned(planned.claim, "missing")
        elif node.cordoned:
            yield Pinned(planned.claim, "cordoned")
        elif not storage.has_room_for(planned.name, planned, name):
            yield Pinned(planned.claim, "full, or has no Ready storage of that kind")
