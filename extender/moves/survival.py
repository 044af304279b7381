"""Which nodes' loss the rest of the cluster could not absorb.

Each node's pods and volumes are packed onto the others, the largest first, as if every volume could
be rebuilt from a mirror or by its application. It uses the model and the ledger directly, since a
full plan for each node in turn would take minutes on a large cluster.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from extender.engine.nodes import Mask, Values, best_of, some
from extender.engine.rules import Blocked
from extender.moves.drain import leaving
from extender.moves.inventory import Volume
from extender.moves.planner import Planner
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.model import Snapshot
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.volume import PoolKind

NOTE = (
    "--survive counts room, and takes every volume to be rebuildable from a mirror or by its "
    "application. Not checked: constraint policies, whole disks, and pools that nodes share."
)


@dataclass(frozen=True, slots=True)
class Loss:
    node: str
    pods: list[str]
    claims: list[str]
    """Those that would find no place."""
    missing_bytes: dict[str, int]
    """By pool."""
    missing_cpu_millis: int
    missing_memory: int


def unabsorbed(planner: Planner) -> list[Loss]:
    losses = (_Packing(planner, name).run() for name, _ in sorted(planner.context.nodes.items()))
    return [each for each in losses if each.pods or each.claims]


class _Packing:
    def __init__(self, planner: Planner, node: str) -> None:
        self._planner = planner
        self._node = node
        self._index = index = planner.context.index
        self._model: Snapshot = planner.simulation.model.snapshot()
        self._open = self._model.nodes.exists.values & ~index.only([node, *planner.closed])
        self._free: dict[PoolKind, Values] = {}
        self._pods: list[Pod] = []
        self._short_of_compute: list[Pod] = []
        self._claims: list[str] = []
        self._missing: Counter[str] = Counter()

    def run(self) -> Loss:
        pods = [pod for pod in leaving(self._planner, self._node) if pod.live and pod.owner_kind]
        for pod in pods:
            self._model.unassign(pod)
        rest = {pod.key: pod for pod in pods}
        for unit in sorted(self._planner.inventory.units(self._node), key=lambda u: -u.size):
            own = [rest.pop(pod.key) for pod in unit.pods if pod.key in rest]
            single = [v for v in unit.volumes if not self._planner.inventory.nodes_of(v)[1:]]
            mirrors = [v for v in unit.volumes if v not in single]
            among = self._open
            for each in mirrors if own else ():
                among = among & self._index.only(self._planner.inventory.nodes_of(each))
            self._place(own, single, among)
            for each in mirrors:
                homes = self._index.only(self._planner.inventory.nodes_of(each))
                self._place([], [each], self._open & ~homes)
        for pod in sorted(rest.values(), key=lambda p: -p.spec.requests.get("cpu", 0)):
            self._place([pod], [], self._open)
        cpu, memory = (
            sum(pod.spec.requests.get(resource, 0) for pod in self._short_of_compute)
            for resource in ("cpu", "memory")
        )
        keys = sorted(pod.key for pod in self._pods)
        return Loss(self._node, keys, sorted(self._claims), dict(self._missing), cpu, memory)

    def _place(self, pods: Sequence[Pod], volumes: Sequence[Volume], among: Mask) -> None:
        needs: Counter[PoolKind] = Counter()
        for each in volumes:
            needs.update(self._needs(each))
        runnable = among
        for pod in pods:
            try:
                runnable = runnable & self._model.feasible(pod, NoWorkLimit())
            except Blocked:
                runnable = self._index.nowhere()
        fits = runnable
        for kind, size in needs.items():
            fits = fits & (self._free_in(kind) >= size)
        if not some(fits):
            self._pods += pods
            self._short_of_compute += () if some(runnable) else pods
            self._claims += (each.claim_key for each in volumes)
            for kind, size in needs.items():
                where = runnable if some(runnable) else among
                if not some(runnable) and some(where & (self._free_in(kind) >= size)):
                    continue  # The pool is not what is lacking.
                self._missing[kind.label] += size
            return
        at = best_of(fits, [*map(self._free_in, needs), self._model.free("cpu")])
        for kind, size in needs.items():
            self._free_in(kind)[at] -= size
        for pod in pods:
            self._model.assign(pod, self._index.names[at])

    def _needs(self, volume: Volume) -> dict[PoolKind, int]:
        storage = self._planner.storage
        found = storage.placed_volume(volume.handle) or self._planner.as_new(volume)
        return {found.pool: found.size} if found and not found.pool.whole_disks else {}

    def _free_in(self, kind: PoolKind) -> Values:
        if kind not in self._free:
            storage = self._planner.storage
            room = storage.ledger.room({"": {kind.resource: 1}}, 0)[kind.resource]
            usable = room.after_assumed - storage.headroom[kind.resource].values
            self._free[kind] = np.where(storage.ready[kind.resource].values, usable, 0)
        return self._free[kind]
