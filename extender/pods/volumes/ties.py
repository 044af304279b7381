"""The nodes to which a pod's claims tie it: where their data is, or has to be made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from extender.kube.selectors import Topology
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.rules.copies import clone_key, snapshot_key
from extender.pods.volumes.storage import Storage

Outage = Literal["gone", "NotReady", ""]


@dataclass(frozen=True, slots=True)
class Tie:
    claim: Claim
    what: Literal["volume", "new volume", "snapshot", "clone source"]
    nodes: tuple[str, ...]
    """Their Node objects may be gone."""
    unmatched: Topology | None = None
    """The volume's node affinity, if no node matches it. `nodes` then has the names in it."""


def outage_of(name: str, context: Context) -> Outage:
    """Empty for a node that is up."""
    if node := context.nodes.get(name):
        return "" if node.ready else "NotReady"
    return "" if name in context.nodes.unreadable else "gone"


def ties_of(pod: Pod, volumes: VolumePlugin) -> list[Tie]:
    return [
        tie for claim in volumes.storage.claims_of(pod) for tie in ties_of_claim(claim, volumes)
    ]


def common_nodes(ties: Sequence[Tie]) -> list[str]:
    """The nodes that every tie allows, in order of name."""
    return sorted(set.intersection(*(set(tie.nodes) for tie in ties))) if ties else []


def ties_of_claim(claim: Claim, volumes: VolumePlugin) -> Iterator[Tie]:
    if claim.volume_name:
        yield from _to_volume(claim, volumes.storage)
        return
    if claim.selected_node:
        yield Tie(claim, "new volume", (claim.selected_node,))
    if claim.source and (planned := volumes.planner.planned_volume(claim)):
        for nodes, _ in planned.source_nodes:
            if nodes:
                yield Tie(claim, "snapshot" if snapshot_key(claim) else "clone source", (*nodes,))
            elif source := volumes.storage.claims.get(clone_key(claim)):  # Its node is gone.
                for tie in _to_volume(source, volumes.storage):
                    yield Tie(claim, "clone source", tie.nodes, tie.unmatched)


def _to_volume(claim: Claim, storage: Storage) -> Iterator[Tie]:
    if not (volume := storage.persistent_volumes.get(claim.volume_name)):
        return
    placed = storage.placed_volume(volume.handle)
    if placed and placed.pins_pod and placed.nodes:
        yield Tie(claim, "volume", placed.nodes)
    elif volume.node_name:
        yield Tie(claim, "volume", (volume.node_name,))
    elif volume.topology:
        nodes = storage.context.node_labels.within(volume.topology)
        if not nodes:
            yield Tie(claim, "volume", _names_in(volume.topology), volume.topology)
        elif len(nodes) == 1 or len(nodes) < storage.context.nodes.count:
            yield Tie(claim, "volume", (*nodes,))


def _names_in(topology: Topology) -> tuple[str, ...]:
    """A local volume's affinity names its node, under a label key of the driver's choice."""
    requirements = [each for term in topology for each in term.requirements]
    by_node = [each for each in requirements if not each.key.endswith(("zone", "region"))]
    names = {name for each in by_node or requirements for name in each.values}
    return tuple(sorted(names)) or (" or ".join(map(str, topology)),)
