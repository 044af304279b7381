"""Whose an underlay path is.

A finalizer proves nothing, since anyone can write one on their own pod. So the proof is a condition
in the pod's status, which a tenant cannot write. Paths from before that proof existed are taken on
trust, but never against a pod that has one.
"""

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from extender.pods.context import Context
from extender.pods.pod import Pod
from extender.pods.policies import finalizers
from extender.pods.policies.directory import SHARED, Directory

TURNBUCKLE_PROFILE = "constraint-policy-scheduler"


class Proof(enum.Enum):
    """The values are the conditions' reasons."""

    ALLOCATED = "Allocated"
    ALLOCATED_IN_NAMESPACE = "AllocatedInNamespace"
    """By a controller of the pod's own namespace, whose ids say nothing of anyone else's."""
    TRUSTED = "Trusted"
    """It was there before we led, or Turnbuckle's descheduler may have written it."""
    NONE = "NotAllocated"


_PROVEN = (Proof.ALLOCATED, Proof.ALLOCATED_IN_NAMESPACE)
_BY_REASON = {proof.value: proof for proof in Proof if proof is not Proof.TRUSTED}


@dataclass(frozen=True, slots=True)
class Record:
    finalizer: str
    path_id: str
    proof: Proof
    scope: str
    """Of the controller that has the path."""


class Ownership:
    def __init__(
        self, context: Context, directory: Directory, has_offer: Callable[[Pod], bool]
    ) -> None:
        self._has_offer = has_offer
        self._context = context
        self._directory = directory
        self._proofs: dict[str, dict[str, Proof]] = {}
        """By UID and path id: what we know without a condition."""
        self._users: dict[str, dict[str, Pod]] = {}
        """By path id and UID: the pods that can prove that it is theirs, and still need it."""

    def records(self, pod: Pod) -> Iterator[Record]:
        for finalizer, path_id in finalizers.recorded_paths(pod).items():
            proof = self._proof(pod, path_id)
            yield Record(finalizer, path_id, proof, self._scope(pod, proof))

    def unmarked(self, pod: Pod) -> list[str]:
        """The ids that it has no proof for, where only our memory says so."""
        ours = self._context.options.scheduler_names
        if pod.scheduler == TURNBUCKLE_PROFILE and pod.scheduler not in ours:
            return []  # Turnbuckle's own scheduler still runs, and we may take over from it.
        unproven = (each.path_id for each in self.records(pod) if each.proof is Proof.NONE)
        return [each for each in unproven if finalizers.condition_for(each) not in pod.conditions]

    def grant(self, pod: Pod, path_id: str, scope: str) -> Proof:
        proof = Proof.ALLOCATED if scope == SHARED else Proof.ALLOCATED_IN_NAMESPACE
        self._proofs.setdefault(pod.uid, {})[path_id] = proof
        return proof

    def uses(self, pod: Pod, path_id: str) -> None:
        self._users.setdefault(path_id, {})[pod.uid] = pod

    def revoke(self, pod: Pod, path_id: str) -> None:
        self._proofs.setdefault(pod.uid, {})[path_id] = Proof.NONE
        self._leave(pod, path_id)

    def may_release(self, pod: Pod, record: Record) -> bool:
        """Whether the path is this pod's, and no one else's."""
        if record.proof is Proof.NONE:
            return False
        for other in self._users.get(record.path_id, {}).values():
            proof = self._proof(other, record.path_id)
            if other.uid != pod.uid and self._scope(other, proof) == record.scope:
                outranked = proof is Proof.TRUSTED and record.proof in _PROVEN
                if not outranked or other.namespace == pod.namespace:
                    return False
        return True

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and not (new and new.uid == old.uid):
            for path_id in self._proofs.pop(old.uid, ()):
                self._leave(old, path_id)
            old = None
        if not new or not (new.finalizers or (old and old.finalizers)):
            return
        proofs = self._proofs.setdefault(new.uid, {})
        recorded = finalizers.recorded_paths(new)
        has_offer = functools.cache(functools.partial(self._has_offer, new))
        for finalizer, path_id in recorded.items():
            if path_id not in proofs:
                inherited = not self._context.acting
                mitigated = new.node and finalizers.is_deschedulers(finalizer) and has_offer()
                proofs[path_id] = (
                    Proof.TRUSTED if path_id and (inherited or mitigated) else Proof.NONE
                )
            if new.deleting:
                self._leave(new, path_id)
            elif new.node and self._proof(new, path_id) is not Proof.NONE:
                self.uses(new, path_id)
        gone = set(finalizers.recorded_paths(old).values()) if old else set()
        for path_id in gone - set(recorded.values()):
            # The watch may trail a bind that has just been granted the same path again.
            if proofs.get(path_id) not in _PROVEN:
                proofs.pop(path_id, None)
            if new.node:
                self._leave(new, path_id)

    def _proof(self, pod: Pod, path_id: str) -> Proof:
        known = self._proofs.get(pod.uid, {}).get(path_id, Proof.NONE)
        if known in _PROVEN:
            return known
        return _BY_REASON.get(pod.conditions.get(finalizers.condition_for(path_id), ""), known)

    def _scope(self, pod: Pod, proof: Proof) -> str:
        if proof in _PROVEN:
            return SHARED if proof is Proof.ALLOCATED else pod.namespace
        return self._directory.underlay_scope(pod.namespace)

    def _leave(self, pod: Pod, path_id: str) -> None:
        users = self._users.get(path_id, {})
        users.pop(pod.uid, None)
        if not users:
            self._users.pop(path_id, None)
