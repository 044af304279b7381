"""What the pod pipeline asks of a plugin, and how a plugin reads the cache."""

from typing import Protocol, TypeVar

from extender.engine.plugins import Assessment, Plugin, Refusal
from extender.kube.store import Store
from extender.pods.pod import Pod

T = TypeVar("T")


class PodPlugin(Plugin[Pod], Protocol):
    def assess_binding(self, pod: Pod, node: str) -> Assessment | None:
        """What can have gone wrong for this node since filter passed it."""

    def start(self) -> None:
        """The caches are filled."""

    def tick(self) -> None:
        """Time has passed."""


class Blocked(Exception):
    """No node can take the pod, or none for now if `provisional`."""

    def __init__(self, refusal: Refusal, *, provisional: bool = False) -> None:
        self.refusal = refusal
        self.provisional = provisional


class Lookup:
    """Reads the cache for one assessment, which then depends on whatever was looked up."""

    def __init__(self, assessment: Assessment) -> None:
        self._assessment = assessment

    def find(self, store: Store[T], key: str) -> T | None:
        kind = store.resource.kind
        self._assessment.depends_on.add((kind, key))
        if problem := store.unreadable.get(key):
            reason = f"node(s) refused: {kind} {key} cannot be read: {problem}"
            raise Blocked(Refusal("unreadable", reason))
        return store.get(key)

    def expect(self, store: Store[T], key: str) -> T | None:
        """Find an object that kube-scheduler has seen, so that a miss means our cache trails."""
        found = self.find(store, key)
        if found is None:
            self.doubt(store, key)
        return found

    def doubt(self, store: Store[T], key: str) -> None:
        self._assessment.unconfirmed.add((store.resource.kind, key))
