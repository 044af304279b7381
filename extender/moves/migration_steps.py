"""Plans the step that copies volumes to another node, and sends their pods after them."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import orjson
from msgspec import structs

from extender.engine.nodes import Mask, best_of
from extender.engine.plugins import NodeFilter
from extender.kube.fields import Fields
from extender.kube.quantity import format_bytes
from extender.moves.draft import STAYING, Draft, Refused, other_scheduler, pod_volumes, step_volume
from extender.moves.inventory import Unit, Volume
from extender.moves.plan import PodResult
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.pod import Pod, read_pod
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules.room import capacity
from extender.pods.volumes.volume import NewVolume


class MigrationSteps:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._driver = draft.driver
        self._inventory = draft.inventory
        self._simulation = draft.simulation
        self._survey = draft.survey

    async def plan(self, unit: Unit, among: Mask | None = None) -> Refused | None:
        if why := self.why_immovable(unit):
            return Refused(why)
        among = self._draft.context.index.known() if among is None else among
        if reserved := self._draft.reserved_target(unit):
            with self._draft.trial() as trial:
                trial.keep = not await self._migrate(
                    unit, self._draft.context.index.only([reserved])
                )
            if trial.keep:
                return None
        with self._draft.trial() as trial:
            refused = await self._migrate(unit, among)
            trial.keep = not refused
        return refused

    def why_immovable(self, unit: Unit) -> str:
        if unit.node in self._survey.not_ready:
            return (
                f"{unit.node} is not Ready, and a migration reads from it; see `extender recover`"
            )
        handles = {each.handle for each in unit.volumes}
        for volume in unit.volumes:
            if why := self._driver.why_immovable(volume.handle, unit.node):
                return f"claim {volume.claim_key} cannot move: {why}"
            if strays := self._driver.group_mates(volume.handle, unit.node) - handles:
                return f"claim {volume.claim_key} cannot move without volume {min(strays)}"
        for pod in unit.pods:
            if pod.owner_kind in STAYING:
                return f"pod {pod.key} stays: {STAYING[pod.owner_kind]}"
            if not self._draft.is_ours(pod):
                return other_scheduler(pod)
        budgets = Counter(b for pod in unit.pods if pod.node for b in self._survey.budgets_of(pod))
        for budget, count in budgets.items():
            if count > max(budget.allowed, 1):
                return f"{count} pods must stop together, which budget {budget.key} does not allow"
        return ""

    async def _migrate(self, unit: Unit, among: Mask) -> Refused | None:
        index, claims = (
            self._draft.context.index,
            [each.claim for each in unit.volumes if each.claim],
        )
        homes = {each: self._inventory.nodes_of(each) for each in unit.volumes}
        room = self._room(unit.volumes, unit)
        fits = room.after_assumed & among
        # A node that has replicas of some of them needs room only for the others.
        for node in {node for nodes in homes.values() for node in nodes}:
            lacking, at = [v for v in unit.volumes if node not in homes[v]], index.find(node)
            useful = bool(lacking and unit.pods and among[at])
            fits[at] = useful and self._room(lacking, unit).after_assumed[at]
        why = refusal(capacity, claims, f"no room to migrate {format_bytes(unit.size)}")
        filters = [
            self._draft.away_from(unit.node),
            self._draft.uncordoned(),
            NodeFilter(fits, why),
        ]

        moving = {each.key for each in claims}
        stopped = self._draft.stop(unit.pods, unit)
        pods = [
            structs.replace(pod, claims=tuple(use for use in pod.claims if use.key not in moving))
            for pod in stopped
        ]
        passed = await self._common_nodes(pods, filters, unit)
        if isinstance(passed, Refused):
            return passed
        with_room = sorted(index.names[at] for at in np.flatnonzero(passed))
        scores = room.scores
        if pods:
            scores = scores + self._simulation.model.scores(pods[0], passed, NoWorkLimit())
        target = index.names[best_of(passed, [scores])]

        lacking = [each for each in unit.volumes if target not in homes[each]]
        spares = self._spares(lacking, unit)
        volumes = [
            step_volume(each, self._copy(each), self._driver.batch_of(each.handle), each in spares)
            for each in self._in_batches(lacking)
        ]
        for each in lacking:
            self._driver.assume_migrated(each.handle, unit.node, target)
            self._draft.set_result(each, unit.node, "migrates", target)
        for pod in stopped:  # Now with its volumes, and beside the pods before it.
            self._simulation.assume(pod)
            judgement = await self._simulation.judge(pod, [self._draft.only_on(target)])
            if not judgement.passes:
                return Refused(causes=self._draft.explain(judgement))
            self._simulation.assign(pod, target, judgement)
            own = pod_volumes(pod, lacking)
            self._draft.plan.pods[pod.key] = PodResult(
                pod.key, "needs-migration", target, own, with_room
            )
        self._draft.add_step("migrate", unit.node, target, unit.pods, volumes)
        return None

    async def _common_nodes(
        self, pods: Sequence[Pod], filters: Sequence[NodeFilter], unit: Unit
    ) -> Mask | Refused:
        if not pods:
            # No pod needs CPU there now, but a node that could take the next one is better.
            pod = self._next_pod(unit)
            idle = structs.replace(pod, spec=structs.replace(pod.spec, requests={}))
            for each in (pod, idle):
                if (judgement := await self._simulation.judge(each, filters)).passes:
                    return judgement.decision.passed
            return Refused(causes=self._draft.explain(judgement))
        for pod in pods:
            self._simulation.assume(pod)
            if not (judgement := await self._simulation.judge(pod, filters)).passes:
                return Refused(causes=self._draft.explain(judgement))
            why = CORDON.refusal(f"pod {pod.key}, which shares its volume, cannot run there")
            filters = [*filters, NodeFilter(judgement.decision.passed, why)]
        return judgement.decision.passed

    def _next_pod(self, unit: Unit) -> Pod:
        """The pod that is likeliest to use these volumes on their new node, without its claims."""
        claim = unit.volumes[0].claim
        assert claim
        if users := self._inventory.users(unit.volumes):
            return structs.replace(users[0], claims=(), node="", waiting=True)
        if member := self._survey.member_of(claim.key):
            template = member.template
            metadata, spec = template.child("metadata").data, template.child("spec").data
        else:
            wishes, metadata = self._driver.wishes_of(claim), {}
            texts = {"affinity": wishes.affinity, "tolerations": wishes.tolerations}
            spec = {key: orjson.loads(text) for key, text in texts.items() if text}
        names = {"namespace": claim.key.partition("/")[0], "name": f"next pod of {claim.name}"}
        return read_pod(Fields({"metadata": metadata | names, "spec": spec | {"volumes": []}}))

    def _in_batches(self, volumes: Sequence[Volume]) -> list[Volume]:
        """The largest batch last, which makes for the fewest spare bytes."""
        sizes: Counter[str] = Counter()
        for each in volumes:
            sizes[self._driver.batch_of(each.handle)] += each.size
        batch = {each: self._driver.batch_of(each.handle) for each in volumes}
        return sorted(volumes, key=lambda each: (sizes[batch[each]], batch[each]))

    def _spares(self, lacking: Sequence[Volume], unit: Unit) -> list[Volume]:
        """HwameiStor wants room for all of a pod's claims at each migration, moved ones too."""
        last = self._driver.batch_of(self._in_batches(lacking)[-1].handle)
        used = self._inventory.users(unit.volumes)
        return [
            each for each in unit.volumes if used and self._driver.batch_of(each.handle) != last
        ]

    def _room(self, lacking: Sequence[Volume], unit: Unit) -> Capacity:
        spares = [self._copy(each, "spare") for each in self._spares(lacking, unit)]
        return Capacity([*map(self._copy, lacking), *spares], 0, self._draft.storage)

    def _copy(self, volume: Volume, purpose: str = "copy") -> NewVolume:
        placed = self._draft.storage.placed_volume(volume.handle)
        assert placed
        assert volume.claim
        uid = f"{purpose}-{volume.claim.uid}"
        claim = structs.replace(volume.claim, uid=uid, volume_name="", selected_node="")
        return NewVolume(claim, placed.pool, placed.size)
