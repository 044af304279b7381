"""What the pod pipeline asks of a plugin, and how a plugin reads the cache."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from extender.engine.nodes import Mask
from extender.engine.plugins import Plugin, PluginResult
from extender.engine.rules import Blocked, Rule
from extender.engine.signals import Topic
from extender.kube.indexes import Index
from extender.kube.store import Store
from extender.pods.cluster.pod import Pod

T = TypeVar("T")


UNREADABLE: Rule[Any] = Rule(
    "unreadable",
    requires="Every object that the pod depends on can be read",
    waits_for="the object to be mended",
    remedy="correct the field that is named",
)
UNSEEN: Rule[Any] = Rule(
    "unseen",
    requires="The pod's claims and their PersistentVolumes have been seen",
    waits_for="its claim or PersistentVolume to exist",
    remedy="create it",
)


class PodPlugin(Plugin[Pod]):
    rules: Sequence[Rule[Any]] = ()
    """Every rule by which it refuses."""

    def assess_offer(self, pod: Pod, offered: Mask) -> PluginResult | None:
        """What follows from kube-scheduler's own filters having just passed these nodes."""
        return None

    def assess_binding(self, pod: Pod, node: str) -> PluginResult | None:
        """What can have gone wrong for this node since filter passed it."""
        return None

    def filtered(self, pod: Pod, passed: Sequence[str], *, parked: bool) -> None:
        """filter has answered for a pod, whether or not the plugin had anything to say."""

    def binding(self, pod: Pod, node: str) -> AbstractAsyncContextManager[None]:
        """Surrounds the creation of the Binding. Raises BindError to prevent it."""
        return nullcontext()

    def start(self) -> None:
        """The caches are filled and we lead, for the first time or again."""

    async def run(self) -> None:
        """Background work, until it is cancelled. It rests unless `context.acting`."""


class BindError(Exception):
    """The pod is not bound to the node that was asked for."""


class Lookup:
    """Reads the cache for one result, which then depends on whatever was looked up."""

    def __init__(self, result: PluginResult) -> None:
        self._result = result

    def find(self, store: Store[T], key: str) -> T | None:
        kind = store.resource.kind
        self._result.depends_on.add((kind, key))
        if problem := store.unreadable.get(key):
            reason = f"node(s) refused: {kind} {key} cannot be read: {problem}"
            raise Blocked(UNREADABLE.refusal(reason))
        return store.get(key)

    def all(self, index: Index[T], term: str) -> Mapping[str, T]:
        self._result.depends_on.add((index.name, term))
        return index[term]

    def expect(self, store: Store[T], key: str) -> T | None:
        """Find an object that kube-scheduler has seen, so that a miss means our cache trails."""
        found = self.find(store, key)
        if found is None:
            self.mark_for_refresh(store, key)
        return found

    def depend_on(self, topic: Topic) -> None:
        self._result.depends_on.add(topic)

    def mark_for_refresh(self, store: Store[T], key: str) -> None:
        self._result.unconfirmed.add((store.resource.kind, key))
