"""Plans the few moves that let waiting pods run, and that bring the fullest pools down."""

from collections.abc import Sequence

import numpy as np

from extender.engine.nodes import Mask, Values
from extender.moves.drain import leaving
from extender.moves.inventory import Unit
from extender.moves.plan import Plan, PodResult, PoolChange
from extender.moves.planner import Planner, step_volume
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.pod import Pod
from extender.pods.volumes.result import VolumeResult
from extender.pods.volumes.volume import PoolKind

ABOVE_THE_MEAN = 0.05
"""When a whole class is full, a pool is brought down only to this much above the class's mean."""
NODES_TRIED = 5
"""For a waiting pod's new volumes: how many of the nodes that lack least we try to clear."""


class Rebalance:
    def __init__(self, planner: Planner, above: float, *, delete_emptydir_data: bool) -> None:
        """`above` is the share of a pool from which it counts as too full."""
        self._planner = planner
        self._storage = planner.storage
        self._index = planner.context.index
        self._above = above
        self._delete_emptydir_data = delete_emptydir_data
        self._totals: dict[PoolKind, Values] = {}
        for node, kind, pool in self._storage.pools():
            if not kind.whole_disks and not pool.unlimited:
                blank = np.zeros(len(self._index.known()), np.int64)
                self._totals.setdefault(kind, blank)[self._index.find(node)] = pool.total

    async def run(self) -> Plan:
        planner = self._planner
        planner.adopt(None)
        before = {kind: self._used(kind) for kind in self._totals}
        for step in planner.recorded:
            if step.action == "migrate" and not step.started:
                for unit in await self._movable(step.source):
                    if step.volumes[0].volume in {each.name for each in unit.volumes}:
                        await planner.migrate(unit, self._index.only([step.target]))
        planned = -1
        while planned < (planned := len(planner.plan.steps)):
            waiting = [pod for pod in planner.context.pods if self._is_ours_and_waits(pod)]
            for pod in sorted(waiting, key=lambda pod: (-pod.priority, pod.key)):
                await self._help(pod)
            for kind in self._totals:
                await self._relieve(kind)
        for kind, totals in self._totals.items():
            used = zip(
                totals.tolist(), before[kind].tolist(), self._used(kind).tolist(), strict=True
            )
            planner.plan.pools += (
                PoolChange(self._index.names[at], kind.label, *figures)
                for at, figures in enumerate(used)
                if figures[0]
            )
        planner.plan.pools.sort(key=lambda each: (each.pool, each.node))
        return planner.plan

    def _is_ours_and_waits(self, pod: Pod) -> bool:
        ours = self._planner.context.is_ours(pod)
        return ours and pod.waiting and bool(pod.claims) and not pod.nominated_node

    def _used(self, kind: PoolKind) -> Values:
        room = self._storage.ledger.room({"": {kind.resource: 1}}, 0)[kind.resource]
        used: Values = self._totals[kind] - room.after_assumed
        return used

    def _size_in(self, unit: Unit, kind: PoolKind) -> int:
        placed = (self._storage.placed_volume(each.handle) for each in unit.volumes)
        return sum(each.size for each in placed if each and each.pool == kind)

    def _limit(self, kind: PoolKind) -> Values:
        """In bytes. Moves leave the mean as it is, so a second run has the same limit."""
        totals = self._totals[kind]
        mean = self._used(kind)[totals > 0].sum() / max(totals.sum(), 1)
        limit: Values = (totals * max(self._above, mean + ABOVE_THE_MEAN)).astype(np.int64)
        return limit

    def _stays_below_limit(self, unit: Unit) -> Mask:
        nodes = self._index.known().copy()
        for kind in self._totals:
            if size := self._size_in(unit, kind):
                nodes &= self._used(kind) + size <= self._limit(kind)
        return nodes

    async def _relieve(self, kind: PoolKind) -> None:
        limit, totals = self._limit(kind), self._totals[kind]
        over = np.flatnonzero((self._used(kind) > limit) & (totals > 0))
        for at in over[np.argsort(-self._used(kind)[over] / totals[over], kind="stable")]:
            while (excess := int(self._used(kind)[at] - limit[at])) > 0:
                if not await self._move_one(self._index.names[at], kind, excess):
                    break

    async def _move_one(
        self, node: str, kind: PoolKind, excess: int, *, anywhere: bool = False
    ) -> bool:
        """The smallest unit that is enough, if possible with no pod to stop; else the largest."""

        def cost(unit: Unit) -> tuple[bool, bool, int]:
            size = self._size_in(unit, kind)
            return (False, bool(unit.pods), size) if size >= excess else (True, False, -size)

        units = [unit for unit in await self._movable(node) if self._size_in(unit, kind)]
        for unit in sorted(units, key=cost):
            among = self._stays_below_limit(unit)
            if not await self._planner.migrate(unit, among):
                return True
            if anywhere and not await self._planner.migrate(unit):
                return True
        return False

    async def _movable(self, node: str) -> list[Unit]:
        return [
            unit
            for unit in self._planner.inventory.units(node)
            if not self._planner.why_immovable(unit)
            and all([await self._may_stop(pod) for pod in unit.pods])
        ]

    async def _may_stop(self, pod: Pod) -> bool:
        """No pod is stopped twice, or just after it was helped to run."""
        planner, delete = self._planner, self._delete_emptydir_data
        if pod.key in planner.plan.pods:
            return False
        return pod.waiting or not await planner.why_not_evicted(pod, delete_emptydir_data=delete)

    async def _runs_now(self, pod: Pod) -> bool:
        simulation = self._planner.simulation
        if passes := (judgement := await simulation.judge(pod)).passes:
            node = simulation.place(pod, judgement)
            self._planner.plan.pods[pod.key] = PodResult(pod.key, "runs", node)
        return passes

    async def _help(self, pod: Pod) -> None:
        planner = self._planner
        if planner.context.pods.get(pod.key) != pod:
            return
        if (judgement := await planner.simulation.judge(pod)).passes:
            planner.simulation.place(pod, judgement)  # It needs no help, but it will take room.
            return
        volumes = list(filter(None, (planner.inventory.by_claim.get(u.key) for u in pod.claims)))
        homes = sorted({node for each in volumes for node in planner.inventory.nodes_of(each)})
        for node in homes:
            if await self._evict_for(pod, node):
                return
        for node in homes:
            for unit in await self._movable(node):
                if pod in unit.pods and not await planner.migrate(unit):
                    return
        results = (each for each in judgement.ours.results if isinstance(each, VolumeResult))
        wanted: dict[PoolKind, int] = {}
        for new in (new for each in results for new in each.demand.new):
            if new.pool in self._totals:
                wanted[new.pool] = wanted.get(new.pool, 0) + new.size
        if wanted:
            await self._clear_pool_for(pod, wanted, judgement.ours.offered, homes)

    async def _evict_for(self, pod: Pod, node: str) -> bool:
        """Send pods without local data away from the node that has this pod's data."""
        planner = self._planner
        victims = [
            each
            for each in leaving(planner, node)
            if each.live
            and each.priority <= pod.priority
            and not any(use.key in planner.inventory.by_claim for use in each.claims)
            and await self._may_stop(each)
        ]
        victims.sort(key=lambda each: (each.priority, -each.spec.requests.get("cpu", 0), each.key))
        movable = []
        for victim in victims:
            with planner.trial():
                movable += [] if await planner.evict([victim]) else [victim]
        if not self._fits_without(pod, node, movable):
            return False
        for victim in movable[::-1]:  # Spare as many as possible, the smallest first.
            if self._fits_without(pod, node, rest := [p for p in movable if p is not victim]):
                movable = rest
        with planner.trial() as trial:
            first = len(planner.plan.steps)
            moved = [not await planner.evict([victim]) for victim in movable]
            if movable and all(moved) and await self._runs_now(pod):
                del planner.plan.steps[first:]
                found = (planner.inventory.by_claim.get(use.key) for use in pod.claims)
                volumes = [step_volume(each) for each in found if each]
                planner.add_step("make-room", node, node, movable, volumes, arriving=[pod])
                trial.keep = True
        return trial.keep

    def _fits_without(self, pod: Pod, node: str, victims: Sequence[Pod]) -> bool:
        model = self._planner.simulation.model.snapshot()
        for victim in victims:
            model.unassign(victim)
        at = self._index.find(node)
        return not pod.spec.problem and bool(model.feasible(pod, NoWorkLimit())[at])

    async def _clear_pool_for(
        self, pod: Pod, wanted: dict[PoolKind, int], offered: Mask, homes: Sequence[str]
    ) -> None:
        def lacking(kind: PoolKind) -> Values:
            kept = self._storage.headroom[kind.resource].values
            lack: Values = self._used(kind) + kept + wanted[kind] - self._totals[kind]
            return np.maximum(lack, 0)

        nodes = offered & self._index.only(homes) if homes else offered
        for kind, size in wanted.items():
            nodes = nodes & (self._totals[kind] >= size)
        lack = np.sum([lacking(kind) for kind in wanted], axis=0)
        for at in sorted(np.flatnonzero(nodes & (lack > 0)), key=lack.__getitem__)[:NODES_TRIED]:
            with self._planner.trial() as trial:
                for kind in wanted:
                    while (excess := int(lacking(kind)[at])) and await self._move_one(
                        self._index.names[at], kind, excess, anywhere=True
                    ):
                        pass
                unmoved = self._planner.context.pods.get(pod.key) == pod
                trial.keep = not unmoved or await self._runs_now(pod)
            if trial.keep:
                return
