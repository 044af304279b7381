"""What would become of a node's pods if it were drained."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from msgspec import structs

from extender.advice.causes import Cause, causes_of
from extender.advice.simulation import Simulation
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter
from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.kube.quantity import format_bytes
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules.room import capacity
from extender.pods.volumes.volume import NewVolume

_STAYING = {"DaemonSet": "a drain leaves a DaemonSet's pods", "Node": "it is a static pod"}
_BARE = "no controller would make it again, and kubectl drain needs --force"
NOTE = "Not checked: PodDisruptionBudgets, which can delay a drain, and data in emptyDir volumes."


@dataclass(frozen=True, slots=True)
class Migration:
    claim: str
    volume: str
    size: int


@dataclass(frozen=True, slots=True)
class DrainResult:
    pod: str
    outcome: Literal["moves", "needs-migration", "nowhere", "stays"]
    node: str | None = None
    """Where it would go, after any migration."""
    volumes: list[Migration] = field(default_factory=list)
    nodes_with_room: list[str] = field(default_factory=list)
    """For those volumes and the pod, once the pods before it have moved."""
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Drain:
    def __init__(self, simulation: Simulation, node: str) -> None:
        self._simulation = simulation
        self._context = simulation.context
        self._node = node
        self._migrated: dict[str, Sequence[str]] = {}
        """By claim: where its volume has gone."""

    async def run(self) -> list[DrainResult]:
        simulation, nodes = self._simulation, self._context.nodes
        if not nodes.get(self._node):
            hint = suggestion(self._node, (name for name, _ in nodes.items()), most=None)
            raise CommandError(f"there is no node {self._node}{hint}")
        simulation.cordon(self._node)
        pods = [pod for pod in simulation.model.pods_on(self._node) if pod.live]
        results = {
            pod.key: DrainResult(pod.key, "stays", self._node, notes=[why])
            for pod in pods
            if (why := _STAYING.get(pod.owner_kind))
        }
        evicted = sorted(
            (p for p in pods if p.key not in results), key=lambda p: (-p.priority, p.key)
        )
        left = [simulation.unassign(pod) for pod in evicted]
        simulation.volumes.vacate(self._node, left)
        # Those that can leave by themselves do so at once, and may be what another must follow.
        while (stuck := [pod for pod in left if not await self._moves(pod, results)]) != left:
            left = stuck
        for pod in left:
            if not await self._moves(pod, results):
                results[pod.key] = await self._with_migration(pod) or results[pod.key]
        for pod in evicted:
            results[pod.key].notes.extend([_BARE] * (not pod.owner_kind))
        return [result for _, result in sorted(results.items())]

    async def _moves(self, pod: Pod, results: dict[str, DrainResult]) -> bool:
        simulation = self._simulation
        simulation.inspection.progress.text = f"placing {pod.key}"
        judgement = await simulation.judge(pod, [self._elsewhere()])
        if judgement.passes:
            results[pod.key] = DrainResult(pod.key, "moves", simulation.place(pod, judgement))
        else:
            results[pod.key] = DrainResult(
                pod.key, "nowhere", causes=causes_of(judgement, simulation)
            )
        return judgement.passes

    async def _with_migration(self, pod: Pod) -> DrainResult | None:
        """None if it has no volume here that could be moved."""
        simulation, index = self._simulation, self._context.index
        claims = filter(None, (self._context.claims.get(use.key) for use in pod.claims))
        found = filter(None, (simulation.volumes.copy_of(claim, self._node) for claim in claims))
        homes = [(copy, self._migrated.get(copy.claim.key, nodes)) for copy, nodes in found]
        if not (copies := [copy for copy, _ in homes]):
            return None
        moving = {each.claim.key for each in copies}
        volumes = [Migration(each.claim.key, each.claim.volume_name, each.size) for each in copies]
        room = self._room(copies)
        # A node that has replicas of some of them needs room only for the others.
        for name in {name for _, nodes in homes for name in nodes}:
            lacking = [copy for copy, nodes in homes if name not in nodes]
            room[index.find(name)] = self._room(lacking)[index.find(name)]
        for key in moving & self._migrated.keys():
            room &= index.only(self._migrated[key])
        total = format_bytes(sum(each.size for each in copies))
        why = refusal(capacity, [each.claim for each in copies], f"no room to migrate {total}")
        rest = structs.replace(
            pod, claims=tuple(use for use in pod.claims if use.key not in moving)
        )
        judgement = await simulation.judge(rest, [self._elsewhere(), NodeFilter(room, why)])
        if not judgement.passes:
            return DrainResult(
                pod.key, "nowhere", volumes=volumes, causes=causes_of(judgement, simulation)
            )
        with_room = sorted(index.names[at] for at in np.flatnonzero(judgement.decision.passed))
        node = simulation.place(rest, judgement)
        simulation.volumes.migrate([copy for copy, nodes in homes if node not in nodes], node)
        self._migrated |= dict.fromkeys(moving, (node,))
        return DrainResult(pod.key, "needs-migration", node, volumes, with_room)

    def _elsewhere(self) -> NodeFilter:
        """Even a pod that tolerates the cordon is meant to leave."""
        others = ~self._context.index.only([self._node])
        return NodeFilter(others, CORDON.refusal("the node is being drained"))

    def _room(self, copies: list[NewVolume]) -> Mask:
        if not copies:
            return self._context.index.known()
        return self._simulation.volumes.room_for(copies).after_assumed.copy()
