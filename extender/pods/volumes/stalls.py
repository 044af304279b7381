"""Claims for which we no longer keep room, and how the operator hears of them."""

from dataclasses import dataclass

from extender.kube.events import Notice
from extender.kube.resources import CLAIMS
from extender.pods.claims import Claim

STALLED = "PromiseEnded"


@dataclass(frozen=True, slots=True)
class Stall:
    claim: Claim
    cause: str

    @property
    def notice(self) -> Notice:
        message = f"No room is kept for this claim: {self.cause}"
        return Notice(CLAIMS, self.claim.key, self.claim.uid, STALLED, message, gist=self.cause)
