"""kube-scheduler's filters that look at a pod's claims, whichever driver has them."""

from collections.abc import Callable, Iterator
from typing import Any

from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, PluginResult
from extender.engine.rules import Rule
from extender.engine.spelling import suggestion
from extender.kube.indexes import Index, name_of, namespace_of
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import UNSEEN, Lookup
from extender.pods.volumes.plugin import VolumePlugin

NO_PROVISIONER = "kubernetes.io/no-provisioner"

NO_CLASS: Rule[Any] = Rule(
    "no-class",
    "A Pending claim's StorageClass exists",
    "its StorageClass to exist",
    "create the class, or correct its name",
)
BINDING: Rule[Any] = Rule(
    "binding",
    "Each claim is bound or can be, its volume admits the node, and no pod has it to itself",
    "a volume that it can use on the node",
    "see the claim's Events; if nothing provisions it, add a PersistentVolume that matches",
)


def _claims_in_use(_key: str, pod: Pod) -> list[str]:
    placed = (pod.node or pod.nominated_node) and not pod.finished
    return [use.key for use in pod.claims] if placed else []


class ClaimFilters:
    def __init__(
        self, volumes: VolumePlugin, in_use: Callable[[str], object] | None = None
    ) -> None:
        """`in_use` says, by a claim's key, whether a pod that has a node uses it.

        Without it, this must be made before the stores are filled.
        """
        self._volumes = volumes
        self._storage = volumes.storage
        self.planned: set[str] = set()
        """Claims that are yet to be created, and that an Immediate class would then provision."""
        pods = self._storage.context.pods
        self._in_use = in_use or Index(pods, "claim in use", _claims_in_use).__getitem__

    def filters(self, pod: Pod) -> Iterator[NodeFilter]:
        claims, nowhere = self._storage.claims, self._storage.index.nowhere()
        for use in pod.claims:
            if not (claim := claims.get(use.key)):
                if use.key not in claims.unreadable:
                    known = (
                        each.name for each in claims if namespace_of(each.key) == pod.namespace
                    )
                    hint = suggestion(name_of(use.key), known, most=None)
                    yield NodeFilter(nowhere, UNSEEN.refusal(f"there is no claim {use.key}{hint}"))
                continue
            for passes, rule, why in self._of_claim(claim):
                yield NodeFilter(passes, rule.refusal(f"claim {claim.name}: {why}"))
        yield from self._one_volume_each(pod)

    def smallest_first(self, pod: Pod) -> list[Claim]:
        """The order in which kube-scheduler matches a pod's claims to Available volumes."""
        return sorted(self._storage.claims_of(pod), key=lambda claim: claim.size)

    def _one_volume_each(self, pod: Pod) -> Iterator[NodeFilter]:
        """Two claims may match the same Available volume, and only one can have it."""
        taken: dict[str, Mask] = {}
        for claim in self.smallest_first(pod) if pod.claims[1:] else ():
            if (volumes := self._static_volumes(claim)) is None:
                continue
            served = self._storage.index.nowhere()
            for name, nodes in volumes:
                earlier = taken.get(name, self._storage.index.nowhere())
                gets = nodes & ~served & ~earlier
                taken[name], served = earlier | gets, served | gets
            why = f"claim {claim.name}: the pod's other claims take the volumes that match it there"
            yield NodeFilter(served, BINDING.refusal(why))

    def static_match(self, claim: Claim, node: str) -> str:
        """The Available volume that it gets there, if nothing is provisioned for it."""
        at = self._storage.index.find(node)
        return next((name for name, nodes in self._static_volumes(claim) or () if nodes[at]), "")

    def _of_claim(self, claim: Claim) -> Iterator[tuple[Mask, Rule[Any], str]]:
        storage, index = self._storage, self._storage.index
        if claim.terminating:
            yield index.nowhere(), BINDING, "it is being deleted"
        if claim.exclusive and self._in_use(claim.key):
            yield index.nowhere(), BINDING, "it is ReadWriteOncePod, and another pod uses it"
        if claim.volume_name:
            if not (volume := storage.persistent_volumes.get(claim.volume_name)):
                yield index.nowhere(), UNSEEN, f"there is no PersistentVolume {claim.volume_name}"
            elif volume.topology:
                why = "its volume's node affinity names other nodes"
                yield storage.within(volume.topology), BINDING, why
            return
        name, storage_class = claim.storage_class, storage.classes.get(claim.storage_class)
        if (static := self._static_volumes(claim)) is not None:
            reach = index.nowhere()
            for _, nodes in static:
                reach |= nodes
            if name and not storage_class and not static:
                hint = suggestion(name, (each for each, _ in storage.classes.items()))
                yield reach, NO_CLASS, f"there is no StorageClass {name}{hint}"
            cause = f"StorageClass {name} provisions nothing" if name else "it has no StorageClass"
            yield reach, BINDING, f"{cause}, and no Available volume there matches it"
        elif storage_class and not storage_class.waits_for_pod and claim.key not in self.planned:
            yield index.nowhere(), BINDING, f"StorageClass {name} has not provisioned it yet"
        elif storage_class and storage_class.topology:
            why = f"StorageClass {name} allows other nodes"
            yield storage.within(storage_class.topology), BINDING, why
        ours = self._volumes.planner.driver_of_class(name)
        if claim.selected_node and storage_class and storage_class.waits_for_pod and not ours:
            yield index.only([claim.selected_node]), BINDING, "another node is selected for it"

    def _static_volumes(self, claim: Claim) -> list[tuple[str, Mask]] | None:
        """Each with its nodes. None if the claim is bound, or would be provisioned."""
        storage = self._storage
        storage_class = storage.classes.get(claim.storage_class)
        if claim.volume_name or (storage_class and storage_class.provisioner != NO_PROVISIONER):
            return None
        unused = PluginResult()
        work = WorkLimit(storage.context.deferred, unused, "")
        found = []
        for name in self._volumes.planner.available.matches(claim, Lookup(unused), work):
            topology = volume.topology if (volume := storage.persistent_volumes.get(name)) else None
            found.append((name, storage.within(topology) if topology else storage.index.known()))
        return found
