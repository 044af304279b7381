"""The volumes on each node, and which of them must move together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from extender.kube.selectors import Topology
from extender.moves.hwameistor import HwameiStorVolumes
from extender.moves.survey import Survey
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.storage import Storage


@dataclass(frozen=True, slots=True, eq=False)
class Volume:
    name: str
    """Its PersistentVolume's, or else the driver's."""
    handle: str
    size: int
    claim: Claim | None

    @property
    def claim_key(self) -> str:
        return self.claim.key if self.claim else ""


@dataclass(frozen=True, slots=True)
class Unit:
    """Volumes on one node that share a pod, a StatefulSet member or a driver's group."""

    node: str
    volumes: Sequence[Volume]
    pods: Sequence[Pod]
    """Those that run on that node or wait for one. A pod that runs on a mirror is not stopped."""

    @property
    def size(self) -> int:
        return sum(each.size for each in self.volumes)


class Inventory:
    def __init__(self, storage: Storage, driver: HwameiStorVolumes, survey: Survey) -> None:
        self._storage = storage
        self._driver = driver
        self._survey = survey
        self._users: dict[str, list[str]] = defaultdict(list)
        self._by_node: dict[str, list[Volume]] = defaultdict(list)
        self.by_claim: dict[str, Volume] = {}
        ephemeral = set()
        for pod in storage.context.pods:
            for use in pod.claims:
                self._users[use.key].append(pod.key)
                if use.ephemeral:
                    ephemeral.add(use.key)
        claims = {claim.volume_name: claim for claim in storage.claims if claim.volume_name}
        volumes = [
            Volume(name, bound.handle, bound.size, claims.get(name))
            for name, bound in sorted(storage.persistent_volumes.items())
            if name in claims or not bound.available
        ]
        handles = {each.handle for each in storage.persistent_volumes}
        volumes += (Volume(h, h, size, None) for h, size in driver.sizes() if h not in handles)
        for volume in volumes:
            if volume.claim_key not in ephemeral:  # Such a volume ends with its pod.
                for node in self.nodes_of(volume):
                    self._by_node[node].append(volume)
                    self.by_claim[volume.claim_key] = volume

    def nodes_of(self, volume: Volume) -> Sequence[str]:
        """Where its data is. Nowhere, for network storage that several nodes can attach."""
        if placed := self._storage.placed_volume(volume.handle):
            return placed.nodes if placed.pins_pod else ()
        bound = self._storage.persistent_volumes.get(volume.name)
        if bound and bound.node_name:
            return [bound.node_name]
        if not bound or not bound.topology:
            return ()
        if nodes := self._storage.context.node_labels.within(bound.topology):
            return nodes if len(nodes) == 1 and _node_values(bound.topology) else ()
        return sorted(_node_values(bound.topology))  # Its Node has been deleted.

    def on(self, node: str) -> list[Volume]:
        """Those that were there to begin with, and that the plan has not moved."""
        return [each for each in self._by_node.get(node, ()) if node in self.nodes_of(each)]

    def users(self, volumes: Iterable[Volume]) -> list[Pod]:
        return [pod for pod in self.mentioning(volumes) if not pod.finished]

    def mentioning(self, volumes: Iterable[Volume]) -> list[Pod]:
        """The pods that name their claims, finished ones too."""
        keys = sorted({key for each in volumes for key in self._users.get(each.claim_key, ())})
        return list(filter(None, map(self._storage.context.pods.get, keys)))

    def units(self, node: str) -> list[Unit]:
        """Of the volumes that have a claim."""
        joined: list[tuple[set[tuple[str, str]], list[Volume]]] = []
        for volume in (each for each in self.on(node) if each.claim):
            ties, volumes = self._ties(volume), [volume]
            for other in [each for each in joined if not ties.isdisjoint(each[0])]:
                joined.remove(other)
                ties, volumes = ties | other[0], other[1] + volumes
            joined.append((ties, volumes))
        return [
            Unit(node, volumes, [pod for pod in self.users(volumes) if pod.node in ("", node)])
            for _, volumes in joined
        ]

    def _ties(self, volume: Volume) -> set[tuple[str, str]]:
        ties = {("pod", pod.key) for pod in self.users([volume])}
        if member := self._survey.member_of(volume.claim_key):
            ties.add(("pod", member.key))
        return ties | {("group", self._driver.batch_of(volume.handle) or volume.name)}


def _node_values(topology: Topology) -> set[str]:
    """The values that it lists for labels other than a zone or a region."""
    listing = (r for term in topology for r in term.requirements if r.operator == "In")
    return {v for r in listing if not r.key.endswith(("zone", "region")) for v in r.values}
