"""What would become of a pod's claims, played on a copy of the cluster that nothing is watching."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from extender.engine.decision import Decision
from extender.kube.quantity import format_bytes
from extender.kube.resources import Resource
from extender.kube.store import Store
from extender.pods.cluster.claims import Claim, MatchCriteria
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.choice import Chooser
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.result import VolumeResult
from extender.pods.volumes.volume import NewVolume, PlacedVolume

_PLANNED = Resource("planned volume", "", "")


class VolumeSimulation:
    def __init__(self, volumes: VolumePlugin) -> None:
        self._storage = storage = volumes.storage
        self._planner = volumes.planner
        self._drivers = volumes.drivers
        self._chooser = Chooser(storage)
        self._planned: Store[PlacedVolume] = Store(_PLANNED, _never_read, storage.context.faults)
        storage.follow(self._planned, lambda volume: volume)
        self.stores: list[Store[Any]] = [storage.claims, storage.persistent_volumes, self._planned]
        """Those in which changes are pretended."""

    def assign(self, pod: Pod, node: str, decision: Decision) -> None:
        """Assume that the pod's new volumes are made, and the Available ones it matches taken."""
        storage = self._storage
        for own in (each for each in decision.results if isinstance(each, VolumeResult)):
            for volume in own.demand.new:
                if not storage.placed_volume(volume.name):
                    nodes = tuple(self._nodes_for(volume, node, own, decision))
                    self._planned.pretend(
                        volume.name, PlacedVolume(nodes, volume.pool, volume.size)
                    )
            for name, claim in own.demand.matched.items():
                self.bind(claim, name)
        for use in pod.claims:
            if (found := storage.claims.get(use.key)) and not found.volume_name:
                storage.claims.pretend(use.key, structs.replace(found, selected_node=node))

    def bind(self, claim: Claim, name: str) -> None:
        volumes = self._storage.persistent_volumes
        if volume := volumes.get(name):
            volumes.pretend(name, replace(volume, available=None))
        self._storage.claims.pretend(
            claim.key, structs.replace(claim, volume_name=name, phase="Bound")
        )

    def vacate(self, node: str, pods: Sequence[Pod]) -> None:
        """Their volumes detach, and the ephemeral ones are asked for anew."""
        for driver in self._drivers:
            driver.detach_from(node)
        for use in (use for pod in pods for use in pod.claims if use.ephemeral):
            if claim := self._storage.claims.get(use.key):
                anew = structs.replace(
                    claim, uid=f"next-{claim.uid}", phase="Pending", criteria=MatchCriteria()
                )
                self._storage.claims.pretend(
                    use.key, structs.replace(anew, volume_name="", selected_node="")
                )

    def copy_of(self, claim: Claim, node: str) -> tuple[NewVolume, Sequence[str]] | None:
        """If its volume is on the node and we know its pool: a replica elsewhere, and its nodes."""
        storage = self._storage
        if not (bound := storage.persistent_volumes.get(claim.volume_name)):
            return None
        moved = structs.replace(claim, uid=f"moved-{claim.uid}", size=bound.size, source=None)
        if placed := storage.placed_volume(bound.handle):
            movable = placed.pins_pod and node in placed.nodes and not placed.pool.whole_disks
            movable &= placed.movable
            return (NewVolume(moved, placed.pool, placed.size), placed.nodes) if movable else None
        nodes = storage.context.node_labels.within(bound.topology or ())
        copy = self._planner.planned_volume(moved) if node in nodes else None
        return (copy, nodes) if copy else None

    def nodes_of(self, claim: Claim) -> Sequence[str]:
        """The nodes of its volume's replicas. Empty if it has no volume, or no node stores it."""
        storage = self._storage
        bound = storage.persistent_volumes.get(claim.volume_name)
        if placed := storage.placed_volume(bound.handle if bound else claim.future_volume):
            return placed.nodes
        if bound and bound.topology:
            return sorted(storage.context.node_labels.within(bound.topology))
        return ()

    def grow(self, claim: Claim, size: int) -> str:
        """Take the room to expand a Bound claim on each of its nodes, or say why it cannot be."""
        storage = self._storage
        bound = storage.persistent_volumes.get(claim.volume_name)
        nodes = self.nodes_of(claim)
        if not bound or not nodes or not (copy := self.copy_of(claim, nodes[0])):
            placed = bound and storage.placed_volume(bound.handle)
            return "its volume is a whole disk" if placed and placed.pool.whole_disks else ""
        pool, extra = copy[0].pool, size - bound.size
        if pool.whole_disks:
            return "its volume is a whole disk" if extra > 0 else ""
        if extra <= 0 or not copy[0].size:  # A thin volume of some drivers reserves nothing.
            return ""
        extra *= max(copy[0].size // max(bound.size, 1), 1)  # A pool may hold several copies.
        growth = NewVolume(structs.replace(claim, uid=f"grown-{claim.uid}"), pool, extra)
        room = self.room_for([growth])
        for node in nodes:
            at = storage.index.find(node)
            if not room.after_assumed[at]:
                free = max(int(room.rooms[pool.resource].after_assumed[at]), 0)
                return (
                    f"it needs {format_bytes(extra)} more on {node}, "
                    f"where the {pool.label} pool has {format_bytes(free)} free"
                )
        self._planned.pretend(growth.name, PlacedVolume(tuple(nodes), pool, extra))
        return ""

    def room_for(self, copies: Sequence[NewVolume]) -> Capacity:
        return Capacity(copies, 0, self._storage)

    def _nodes_for(
        self, volume: NewVolume, node: str, own: VolumeResult, decision: Decision
    ) -> Sequence[str]:
        if volume.replicas == 1 or not own.capacity:
            return [node]
        index, patches = self._storage.index, own.patches
        if patches and patches.replicas and volume in patches.replicas.volumes:
            placement, feasible = patches.replicas, decision.feasible(own)
            peers = self._chooser.with_peers(
                node, placement, own.demand, patches.preferences, feasible, own.capacity.scores
            )
        else:  # The driver picks, and prefers room.
            by_room = np.argsort(-own.capacity.scores, kind="stable")
            peers = [
                *volume.targets,
                *(index.names[at] for at in by_room if own.capacity.after_assumed[at]),
            ]
        return list(dict.fromkeys([node, *peers]))[: volume.replicas]


def _never_read(_raw: object) -> PlacedVolume:
    raise TypeError("planned volumes come from no API server")
