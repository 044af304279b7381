"""Available PersistentVolumes, which kube-scheduler gives a Pending claim before it provisions."""

from collections.abc import Container, Iterator, Mapping
from functools import partial
from typing import Any

from extender.engine.nodes import Mask, some
from extender.engine.rules import Blocked, Rule
from extender.kube.indexes import Index
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.framework.plugin import Lookup
from extender.pods.volumes.reasons import not_yet
from extender.pods.volumes.records import PersistentVolume
from extender.pods.volumes.storage import Storage

MATCHES_PER_TERM = 32

AVAILABLE: Rule[Any] = Rule(
    "available",
    requires="An Available volume that matches the claim is not on its way to another. A claim "
    "with a selector has such a volume",
    waits_for="a matching PersistentVolume",
    remedy="create one, or create the claim anew without its selector",
)


def _suits(volume: PersistentVolume, claim: Claim) -> bool:
    available, asked = volume.available, claim.criteria
    if not available or not asked or volume.size < claim.size:
        return False
    offered = available.criteria
    if (offered.block, offered.attributes_class) != (asked.block, asked.attributes_class):
        return False
    if volume.claim_key:
        return volume.claim_key == claim.key and volume.claim_uid in ("", claim.uid)
    selected = not claim.selector or claim.selector.matches(available.labels)
    return selected and asked.access_modes <= offered.access_modes


class Available:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._context = storage.context
        self._by_class = Index(
            storage.persistent_volumes,
            "available class",
            lambda _, volume: [volume.storage_class] if volume.available else (),
            storage.context.signals.emit,
        )
        self._assumed: dict[str, Claim] = {}
        """By volume: the claim that kube-scheduler has matched to it, before its write says so."""

    def matches(self, claim: Claim, lookup: Lookup, work: WorkLimit) -> list[str]:
        """In kube-scheduler's order: one that names the claim, or else the smallest first."""
        if not (available := lookup.all(self._by_class, claim.storage_class)):
            return []
        if claim.selector:
            work.spend(len(available) * claim.selector.size // MATCHES_PER_TERM, "claim selectors")
        found = sorted(
            (not each.claim_key, each.size, name)
            for name, each in available.items()
            if _suits(each, claim)
        )
        return [name for _, _, name in (found[:1] if found and not found[0][0] else found)]

    def pick(
        self, claim: Claim, matches: list[str], offered: Mask, own: Container[str], lookup: Lookup
    ) -> str:
        """Empty if none will do. `own` go to the pod's other claims. Raises Blocked."""
        contested = False
        for name in self._within_reach(claim, matches, offered):
            if name not in own:
                if self._assumed_for(name, lookup) in ("", claim.uid):
                    return name
                contested = True
        if contested:
            why = "the Available volume that it matches is on its way to another claim"
            raise Blocked(not_yet(AVAILABLE, claim, why), provisional=True)
        return ""

    def assume(self, matched: Mapping[str, Claim]) -> None:
        """Repeating it for the same claim renews nothing."""
        context = self._context
        for name, claim in matched.items():
            earlier, self._assumed[name] = self._assumed.get(name), claim
            if not earlier or earlier.uid != claim.uid:
                forget = partial(self._forget, name)
                context.deadlines.after(("available", name), context.options.hold_timeout, forget)

    def _assumed_for(self, volume: str, lookup: Lookup) -> str:
        """The UID of the claim that it is on its way to, if any."""
        matched = self._assumed.get(volume)
        if not matched:
            return ""
        lookup.depend_on((self._storage.claims.resource.kind, matched.key))
        claim = self._storage.claims.get(matched.key)
        # Of equal volumes, kube-scheduler may have given it another.
        waits = claim and not claim.selected_node and claim.volume_name in ("", volume)
        return matched.uid if claim and waits and claim.uid == matched.uid else ""

    def _forget(self, volume: str) -> None:
        self._context.signals.emit((self._by_class.name, self._assumed.pop(volume).storage_class))

    def _within_reach(self, claim: Claim, names: list[str], offered: Mask) -> Iterator[str]:
        storage = self._storage
        storage_class = storage.classes.get(claim.storage_class)
        for name in names:
            volume = storage.persistent_volumes.get(name)
            if not volume or not storage_class:
                continue
            if storage.provisioner_of(volume) != storage_class.provisioner:
                continue
            # Without node affinity, it is matched whichever node the pod gets.
            if not volume.topology or some(storage.within(volume.topology) & offered):
                yield name
