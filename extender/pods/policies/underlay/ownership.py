"""Which underlay paths were allocated for which pod.

A tenant can add and remove its own pods' finalizers, so those only delay a deletion. The proof of
an allocation is a condition in the pod's status, which a tenant cannot write.
"""

import enum
from collections import defaultdict
from dataclasses import dataclass

from extender.engine.groups import Groups
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.policies.directory import SHARED, Directory
from extender.pods.policies.underlay import finalizers


class Proof(enum.Enum):
    """The values are the conditions' reasons."""

    ALLOCATED = "Allocated"
    ALLOCATED_IN_NAMESPACE = "AllocatedInNamespace"
    """By a controller of the pod's own namespace, whose ids say nothing of anyone else's."""
    TRUSTED = "Trusted"
    """There is only a finalizer, and `trustUnderlayFinalizers` is set. It is never written."""
    NONE = "NotAllocated"


_PROVEN = (Proof.ALLOCATED, Proof.ALLOCATED_IN_NAMESPACE)
_BY_REASON = {proof.value: proof for proof in Proof if proof is not Proof.TRUSTED}


@dataclass(frozen=True, slots=True)
class Record:
    """What one pod shows of one path."""

    path_id: str
    finalizers: tuple[str, ...]
    proof: Proof
    scope: str
    """Of the controller that has the path."""
    condition: Proof | None
    """What the pod's status says, which can trail `proof`."""

    @property
    def condition_says_allocated(self) -> bool:
        return self.condition in _PROVEN

    @property
    def is_unproven(self) -> bool:
        """Someone else wrote the finalizer."""
        return self.proof is Proof.NONE and self.condition is None


@dataclass(frozen=True, slots=True)
class _User:
    namespace: str
    proof: Proof
    scope: str


def _condition_of(pod: Pod, path_id: str) -> Proof | None:
    reason, _ = pod.conditions.get(finalizers.condition_for(path_id), ("", ""))
    return _BY_REASON.get(reason)


class Ownership:
    def __init__(self, context: Context, directory: Directory) -> None:
        self._context = context
        self._directory = directory
        self._known: dict[str, dict[str, Proof | None]] = {}
        """By UID and path id: what this process last did with it, or None if it only saw it."""
        self._users: Groups[str, str, _User] = Groups()
        """By path id and UID: the pods that own it, and still need it."""

    def records(self, pod: Pod) -> list[Record]:
        """The paths that the pod owns, and then those of which it only has a trace."""
        named: dict[str, list[str]] = defaultdict(list)
        for finalizer, path_id in finalizers.recorded_paths(pod).items():
            named[path_id].append(finalizer)
        known = self._known.get(pod.uid, {})
        in_status = (
            message
            for kind, (_, message) in pod.conditions.items()
            if message and kind.startswith(finalizers.OUR_PREFIX)
        )
        trusting = self._context.options.trust_underlay_finalizers
        records = []
        for path_id in dict.fromkeys([*named, *known, *in_status]):
            condition, traces = _condition_of(pod, path_id), tuple(named[path_id])
            by_finalizer = Proof.TRUSTED if trusting and traces and path_id else Proof.NONE
            proof = known.get(path_id) or condition or by_finalizer
            if traces or proof is not Proof.NONE or condition in _PROVEN:
                records.append(Record(path_id, traces, proof, self._scope(pod, proof), condition))
        return sorted(records, key=lambda each: each.proof is Proof.NONE)

    def grant(self, pod: Pod, path_id: str, scope: str) -> Proof:
        proof = Proof.ALLOCATED if scope == SHARED else Proof.ALLOCATED_IN_NAMESPACE
        self._known.setdefault(pod.uid, {})[path_id] = proof
        self._users.put(path_id, pod.uid, _User(pod.namespace, proof, scope))
        return proof

    def revoke(self, uid: str, path_id: str) -> None:
        if uid in self._known:
            self._known[uid][path_id] = Proof.NONE
        self._users.drop(path_id, uid)

    def is_in_use(self, path_id: str, scope: str) -> bool:
        return any(user.scope == scope for user in self._users[path_id].values())

    def is_shared(self, pod: Pod, record: Record) -> bool:
        """Whether another pod still needs the path, and so will be the one to release it."""
        for uid, other in self._users[record.path_id].items():
            if uid != pod.uid and other.scope == record.scope:
                outranked = other.proof is Proof.TRUSTED and record.proof in _PROVEN
                if not outranked or other.namespace == pod.namespace:
                    return True
        return False

    def observe(self, pod: Pod) -> list[Record]:
        """Take in the pod as the watch shows it, and return its records."""
        if not (pod.finalizers or pod.conditions or pod.uid in self._known):
            return []
        known = self._known.setdefault(pod.uid, {})
        for path_id in known:
            self._users.drop(path_id, pod.uid)
            if not self._context.acting and _condition_of(pod, path_id):
                known[path_id] = None  # Another replica leads, and may have changed it.
        records = self.records(pod)
        for each in records:
            if each.proof is not Proof.NONE:
                # Conditions from version 0.1.0 lack the id, and the finalizer can be removed.
                binding = known.setdefault(each.path_id, None) in _PROVEN
                if (pod.node or binding) and not pod.deleting:
                    user = _User(pod.namespace, each.proof, each.scope)
                    self._users.put(each.path_id, pod.uid, user)
        return records

    def forget(self, pod: Pod) -> list[Record]:
        """The pod is gone. Returns the paths that it still owned."""
        if pod.uid not in self._known:
            return []
        owned = [each for each in self.records(pod) if each.proof is not Proof.NONE]
        for path_id in self._known.pop(pod.uid):
            self._users.drop(path_id, pod.uid)
        return owned

    def _scope(self, pod: Pod, proof: Proof) -> str:
        if proof in _PROVEN:
            return SHARED if proof is Proof.ALLOCATED else pod.namespace
        return self._directory.underlay_scope(pod.namespace)
