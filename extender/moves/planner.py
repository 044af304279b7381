"""The one planner. Each step is tried on a simulation, and takes its room from the next."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import orjson
from msgspec import structs

from extender.engine.nodes import Mask, best_of, some
from extender.engine.plugins import NodeFilter
from extender.engine.rules import Blocked
from extender.kube.fields import Fields
from extender.kube.quantity import format_bytes
from extender.kube.store import Store
from extender.moves.hwameistor import HwameiStorVolumes
from extender.moves.inventory import Inventory, Unit, Volume
from extender.moves.plan import Plan, PodResult, PodVolume, VolumeResult, describe
from extender.moves.survey import Survey, is_ready
from extender.pods.cluster.claims import Claim, read_claim
from extender.pods.cluster.deferred import NoWorkLimit
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.pod import REBUILD, Pod, read_pod
from extender.pods.simulation.placement import Judgement, PodSimulation
from extender.pods.volumes.capacity import Capacity
from extender.pods.volumes.move_records import Action, Step, StepPod, StepVolume
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules.room import capacity
from extender.pods.volumes.volume import NewVolume

Command = Literal["drain", "recover", "rebalance"]
Explain = Callable[[Judgement], Sequence[Any]]
STAYING = {"DaemonSet": "a DaemonSet's pods are left alone", "Node": "it is a static pod"}
KEPT_RESOURCES = ("cpu", "memory", "pods")


@dataclass(frozen=True, slots=True)
class Refused:
    """Why a step cannot be planned: a fact of its own, or what the nodes lack."""

    reason: str = ""
    causes: Sequence[Any] = ()


@dataclass(slots=True)
class Trial:
    keep: bool = False


class Planner:
    """Each method that plans a step adds it to `plan`, or changes nothing and says why not."""

    def __init__(
        self, simulation: PodSimulation, survey: Survey, explain: Explain, command: Command
    ) -> None:
        self.simulation = simulation
        self.survey = survey
        self.context = simulation.context
        self.storage = simulation.service.volumes.storage
        self.driver = HwameiStorVolumes(simulation.service.volumes)
        self.inventory = Inventory(self.storage, self.driver, survey)
        self.plan = Plan()
        self.closed: set[str] = set(survey.not_ready)
        """The nodes that nothing may move to."""
        self.recorded: list[Step] = []
        """What an earlier run of the same command has left on the volumes."""
        self._command = command
        self._explain = explain
        self._undo: list[tuple[Store[Any], str, Any]] = []
        for store in self.context.cache.stores.values():
            store.subscribe(partial(self._remember, store))

    def adopt(self, nodes: Collection[str] | None) -> None:
        """Take over this command's records for these nodes, or for all, and report the others."""
        volumes, found = self.storage.persistent_volumes, {}
        for name, volume in list(self.simulation.service.volumes.moves.recorded.items()):
            for step in volume.moves:
                if step.identity not in found or step.started:
                    found[step.identity] = step
            kept = [s for s in volume.moves if s.started or not self._is_own(s, nodes)]
            volumes.pretend(name, replace(volume, moves=tuple(kept)))
        for step in found.values():
            if self._is_own(step, nodes):
                self.recorded.append(step)
            self.plan.notes.append(left_behind(step))

    def _is_own(self, step: Step, nodes: Collection[str] | None) -> bool:
        return step.command == self._command and (nodes is None or step.source in nodes)

    def reserved_target(self, unit: Unit) -> str:
        names = {each.name for each in unit.volumes}
        ours = (s for s in self.recorded if s.source == unit.node and s.action != "fail-over")
        steps = [step for step in ours if any(each.volume in names for each in step.volumes)]
        steps.sort(key=lambda step: bool(step.pods) != bool(unit.pods))
        return steps[0].target if steps else ""

    @contextlib.contextmanager
    def trial(self) -> Iterator[Trial]:
        """Undoes all that was planned inside, unless the trial is marked to be kept."""
        trial, mark = Trial(), len(self._undo)
        model, plan = self.simulation.model.snapshot(), self.plan.copy()
        yield trial
        if not trial.keep:
            for store, key, old in self._undo[mark:][::-1]:
                store.pretend(key, old)
            del self._undo[mark:]
            self.simulation.use_model(model)
            self.plan = plan

    def _remember(self, store: Store[Any], key: str, old: Any, _new: Any) -> None:
        self._undo.append((store, key, old))

    async def evict(self, pods: Sequence[Pod], unit: Unit | None = None) -> Refused | None:
        """Send pods elsewhere and leave the data: to a mirror, if they have volumes here."""
        source, target = unit.node if unit else pods[0].node, ""
        if unit and (strays := [pod for pod in pods if not self._is_ours(pod)]):
            return Refused(_other_scheduler(strays[0]))
        with self.trial() as trial:
            for pod in self._stop(pods, unit):
                together = [self._only(target)] if target else []
                judgement = await self.simulation.judge(pod, [self._open(source), *together])
                if not judgement.passes:
                    return Refused(causes=self._explain(judgement))
                target = self.simulation.place(pod, judgement)
                self.plan.pods[pod.key] = PodResult(pod.key, "moves", target)
            volumes = [step_volume(each) for each in unit.volumes] if unit else []
            self.add_step("fail-over" if unit else "evict", source, target, pods, volumes)
            trial.keep = True
        return None

    async def migrate(self, unit: Unit, among: Mask | None = None) -> Refused | None:
        """Copy the unit's volumes to one node on which all of its pods can run."""
        if why := self.why_immovable(unit):
            return Refused(why)
        among = self.context.index.known() if among is None else among
        if reserved := self.reserved_target(unit):
            with self.trial() as trial:
                trial.keep = not await self._migrate(unit, self.context.index.only([reserved]))
            if trial.keep:
                return None
        with self.trial() as trial:
            refused = await self._migrate(unit, among)
            trial.keep = not refused
        return refused

    def why_immovable(self, unit: Unit) -> str:
        if unit.node in self.survey.not_ready:
            return (
                f"{unit.node} is not Ready, and a migration reads from it; see `extender recover`"
            )
        handles = {each.handle for each in unit.volumes}
        for volume in unit.volumes:
            if why := self.driver.why_immovable(volume.handle, unit.node):
                return f"claim {volume.claim_key} cannot move: {why}"
            if strays := self.driver.group_mates(volume.handle, unit.node) - handles:
                return f"claim {volume.claim_key} cannot move without volume {min(strays)}"
        for pod in unit.pods:
            if pod.owner_kind in STAYING:
                return f"pod {pod.key} stays: {STAYING[pod.owner_kind]}"
            if not self._is_ours(pod):
                return _other_scheduler(pod)
        budgets = Counter(b for pod in unit.pods if pod.node for b in self.survey.budgets_of(pod))
        for budget, count in budgets.items():
            if count > max(budget.allowed, 1):
                return f"{count} pods must stop together, which budget {budget.key} does not allow"
        return ""

    async def _migrate(self, unit: Unit, among: Mask) -> Refused | None:
        index, claims = self.context.index, [each.claim for each in unit.volumes if each.claim]
        homes = {each: self.inventory.nodes_of(each) for each in unit.volumes}
        room = self._room(unit.volumes, unit)
        fits = room.after_assumed & among
        # A node that has replicas of some of them needs room only for the others.
        for node in {node for nodes in homes.values() for node in nodes}:
            lacking, at = [v for v in unit.volumes if node not in homes[v]], index.find(node)
            useful = bool(lacking and unit.pods and among[at])
            fits[at] = useful and self._room(lacking, unit).after_assumed[at]
        why = refusal(capacity, claims, f"no room to migrate {format_bytes(unit.size)}")
        filters = [self._open(unit.node), NodeFilter(fits, why)]

        moving = {each.key for each in claims}
        stopped = self._stop(unit.pods, unit)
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
            scores = scores + self.simulation.model.scores(pods[0], passed, NoWorkLimit())
        target = index.names[best_of(passed, [scores])]

        lacking = [each for each in unit.volumes if target not in homes[each]]
        spares = self._spares(lacking, unit)
        volumes = [
            step_volume(each, self._copy(each), self.driver.batch_of(each.handle), each in spares)
            for each in self._in_batches(lacking)
        ]
        for each in lacking:
            self.driver.assume_migrated(each.handle, unit.node, target)
            self.set_result(each, unit.node, "migrates", target)
        for pod in stopped:  # Now with its volumes, and beside the pods before it.
            self.simulation.assume(pod)
            judgement = await self.simulation.judge(pod, [self._only(target)])
            if not judgement.passes:
                return Refused(causes=self._explain(judgement))
            self.simulation.assign(pod, target, judgement)
            own = pod_volumes(pod, lacking)
            self.plan.pods[pod.key] = PodResult(pod.key, "needs-migration", target, own, with_room)
        self.add_step("migrate", unit.node, target, unit.pods, volumes)
        return None

    async def _common_nodes(
        self, pods: Sequence[Pod], filters: Sequence[NodeFilter], unit: Unit
    ) -> Mask | Refused:
        if not pods:
            # No pod needs CPU there now, but a node that could take the next one is better.
            pod = self._next_pod(unit)
            idle = structs.replace(pod, spec=structs.replace(pod.spec, requests={}))
            for each in (pod, idle):
                if (judgement := await self.simulation.judge(each, filters)).passes:
                    return judgement.decision.passed
            return Refused(causes=self._explain(judgement))
        for pod in pods:
            self.simulation.assume(pod)
            if not (judgement := await self.simulation.judge(pod, filters)).passes:
                return Refused(causes=self._explain(judgement))
            why = CORDON.refusal(f"pod {pod.key}, which shares its volume, cannot run there")
            filters = [*filters, NodeFilter(judgement.decision.passed, why)]
        return judgement.decision.passed

    def _next_pod(self, unit: Unit) -> Pod:
        """The pod that is likeliest to use these volumes on their new node, without its claims."""
        claim = unit.volumes[0].claim
        assert claim
        if users := self.inventory.users(unit.volumes):
            return structs.replace(users[0], claims=(), node="", waiting=True)
        if member := self.survey.member_of(claim.key):
            template = member.template
            metadata, spec = template.child("metadata").data, template.child("spec").data
        else:
            wishes, metadata = self.driver.wishes_of(claim), {}
            texts = {"affinity": wishes.affinity, "tolerations": wishes.tolerations}
            spec = {key: orjson.loads(text) for key, text in texts.items() if text}
        names = {"namespace": claim.key.partition("/")[0], "name": f"next pod of {claim.name}"}
        return read_pod(Fields({"metadata": metadata | names, "spec": spec | {"volumes": []}}))

    def _in_batches(self, volumes: Sequence[Volume]) -> list[Volume]:
        """The largest batch last, which makes for the fewest spare bytes."""
        sizes: Counter[str] = Counter()
        for each in volumes:
            sizes[self.driver.batch_of(each.handle)] += each.size
        batch = {each: self.driver.batch_of(each.handle) for each in volumes}
        return sorted(volumes, key=lambda each: (sizes[batch[each]], batch[each]))

    def _spares(self, lacking: Sequence[Volume], unit: Unit) -> list[Volume]:
        """HwameiStor wants room for all of a pod's claims at each migration, moved ones too."""
        last = self.driver.batch_of(self._in_batches(lacking)[-1].handle)
        used = self.inventory.users(unit.volumes)
        return [each for each in unit.volumes if used and self.driver.batch_of(each.handle) != last]

    def _room(self, lacking: Sequence[Volume], unit: Unit) -> Capacity:
        spares = [self._copy(each, "spare") for each in self._spares(lacking, unit)]
        return Capacity([*map(self._copy, lacking), *spares], 0, self.storage)

    def _copy(self, volume: Volume, purpose: str = "copy") -> NewVolume:
        placed = self.storage.placed_volume(volume.handle)
        assert placed
        assert volume.claim
        uid = f"{purpose}-{volume.claim.uid}"
        claim = structs.replace(volume.claim, uid=uid, volume_name="", selected_node="")
        return NewVolume(claim, placed.pool, placed.size)

    async def rebuild(self, unit: Unit, named: Collection[str]) -> Refused | None:
        """Give up the volumes that are only here, so that their member starts empty elsewhere."""
        lost = [each for each in unit.volumes if not self.has_mirror(each, unit.node)]
        if not lost:
            return Refused("it is not rebuilt, since its volumes have mirrors")
        if why := await self._why_not_rebuilt(unit, lost, named):
            return Refused(why)
        reserved = self.reserved_target(unit)
        with self.trial() as trial:
            (pod,) = self._stop(unit.pods, unit)
            claims = [self._assume_new_claim(each) for each in lost]
            judgement = await self.simulation.judge(pod, [self._open(unit.node)])
            if not judgement.passes:
                return Refused(causes=self._explain(judgement))
            new = [self._planned(each) for each in claims]
            if some(judgement.decision.passed & self.context.index.only([reserved])):
                self.simulation.assign(pod, target := reserved, judgement)
            else:
                target = self.simulation.place(pod, judgement)
            for each in lost:
                self.set_result(each, unit.node, "given-up", target, notes=way_back(each.name))
            self.plan.pods[pod.key] = PodResult(pod.key, "rebuilds", target, pod_volumes(pod, lost))
            volumes = list(map(step_volume, lost, new))
            self.add_step("rebuild", unit.node, target, unit.pods, volumes)
            trial.keep = True
        return None

    def has_mirror(self, volume: Volume, node: str) -> bool:
        """On another node, dead or alive. What an aborted migration has left is no mirror."""
        placed = self.storage.placed_volume(volume.handle)
        return placed is not None and placed.movable and bool(set(placed.nodes) - {node})

    async def _why_not_rebuilt(
        self, unit: Unit, lost: Sequence[Volume], named: Collection[str]
    ) -> str:
        for volume in lost:
            key, member = volume.claim_key, self.survey.member_of(volume.claim_key)
            if not member or [pod.key for pod in self.inventory.users([volume])] != [member.key]:
                return f"claim {key} cannot be rebuilt: that takes a StatefulSet's pod as sole user"
            if not member.may_be_rebuilt and key not in named:
                return (
                    f'to rebuild it empty, annotate its pod template with {REBUILD}: "true", '
                    f"or pass --rebuild {key}"
                )
        if len(unit.pods) != 1 or unit.pods[0].owner_kind != "StatefulSet":
            return "it cannot be rebuilt: its volumes here are not those of one StatefulSet member"
        (pod,) = unit.pods
        for other in self.context.pods:
            if other.owner == pod.owner and other.key != pod.key and await self._is_healthy(other):
                return ""
        return "it cannot be rebuilt: no other member is healthy, so the data would be lost"

    async def _is_healthy(self, pod: Pod) -> bool:
        manifest = await self.survey.manifest(pod)
        node = manifest.child("spec").text("nodeName")
        alive = bool(self.context.nodes.get(node)) and node not in self.survey.not_ready
        return pod.live and alive and is_ready(manifest)

    def _assume_new_claim(self, volume: Volume) -> Claim:
        """As the StatefulSet would make it, which may differ from the one that it has now."""
        assert volume.claim
        template, (namespace, name) = (
            self.survey.claim_template(volume.claim_key),
            volume.claim_key.split("/"),
        )
        identity = {"namespace": namespace, "name": name, "uid": f"next-{volume.claim.uid}"}
        metadata = template.child("metadata").data | identity
        claim = read_claim(Fields({"metadata": metadata, "spec": template.child("spec").data}))
        if claim.declared_class is None and not claim.storage_class:
            defaults = [(c.default_since, n) for n, c in self.storage.classes.items()]
            since, newest = max(defaults, default=("", ""))
            claim = structs.replace(claim, storage_class=newest if since else "")
        self.storage.claims.pretend(claim.key, claim)
        return claim

    def as_new(self, volume: Volume) -> NewVolume | None:
        """What its driver would make for a claim of the same class and size."""
        claim = volume.claim
        return self._planned(structs.replace(claim, size=volume.size)) if claim else None

    def _planned(self, claim: Claim) -> NewVolume | None:
        planner, name = self.simulation.service.volumes.planner, claim.storage_class
        storage_class = self.storage.classes.get(name)
        if storage_class and (driver := planner.driver_of_class(name, storage_class)):
            with contextlib.suppress(Blocked):
                return driver.plan(claim, storage_class)
        return None

    def _stop(self, pods: Sequence[Pod], unit: Unit | None) -> list[Pod]:
        """Returns them as their controllers would make them again."""
        for volume in unit.volumes if unit else ():
            self.driver.assume_detached(volume.handle, unit.node if unit else "")
        waiting = []
        for pod in pods:
            annotations = pod.annotations if self._is_ours(pod) else {}  # Only we read them.
            anew = structs.replace(pod, live=True, deleting=False, annotations=annotations)
            waiting.append(self.simulation.unassign(anew))
        if any(use.ephemeral for pod in pods for use in pod.claims):
            self.simulation.volumes.vacate("", waiting)
        return waiting

    def _is_ours(self, pod: Pod) -> bool:
        return pod.scheduler in self.context.options.scheduler_names

    def _open(self, source: str) -> NodeFilter:
        """Even a pod that tolerates a cordon is meant to leave."""
        closed = self.context.index.only([source, *self.closed])
        return NodeFilter(~closed, CORDON.refusal("the node is being emptied, or is not Ready"))

    def _only(self, node: str) -> NodeFilter:
        why = CORDON.refusal(f"its volumes would be on {node}")
        return NodeFilter(self.context.index.only([node]), why)

    def add_step(
        self,
        action: Action,
        source: str,
        target: str,
        pods: Sequence[Pod],
        volumes: Sequence[StepVolume],
        arriving: Sequence[Pod] = (),
    ) -> None:
        """`arriving` is the pods that need room on the target, if not those that are stopped."""
        requests = {
            name: sum(pod.spec.requests.get(name, 0) for pod in arriving or pods)
            for name in KEPT_RESOURCES
        }
        stopped = tuple(StepPod(pod.key, pod.uid, pod.owner) for pod in pods)
        step = Step(self._command, action, source, target, stopped, tuple(volumes), requests)
        self.plan.steps.append(step)

    def set_result(
        self, volume: Volume, node: str, outcome: str, to: str | None = None, **details: Any
    ) -> None:
        self.plan.volumes[volume.name, node] = VolumeResult(
            volume.name, volume.claim_key or None, node, volume.size, outcome, to, **details
        )

    async def why_not_evicted(self, pod: Pod, *, delete_emptydir_data: bool = False) -> str:
        if not pod.owner_kind:
            return "no controller would make it again, and kubectl drain needs --force"
        budgets = self.survey.budgets_of(pod) if pod.node else []
        if budgets[1:]:
            return "the Eviction API refuses a pod that has several PodDisruptionBudgets"
        if budgets and budgets[0].never_allows:
            return f"PodDisruptionBudget {budgets[0].key} never lets a pod stop"
        volumes = (await self.survey.manifest(pod)).child("spec").children("volumes")
        if pod.node and not delete_emptydir_data and any(v.has("emptyDir") for v in volumes):
            return "its emptyDir data would be lost, which takes --delete-emptydir-data"
        return ""


def _other_scheduler(pod: Pod) -> str:
    return f"pod {pod.key} uses another scheduler, which would not follow its data"


def step_volume(
    volume: Volume, new: NewVolume | None = None, batch: str = "", spare: bool = False
) -> StepVolume:
    """`new` is what will take room on the target."""
    assert volume.claim
    named = StepVolume(volume.name, volume.claim.key, volume.claim.uid, volume.handle, volume.size)
    if not new or new.pool.whole_disks:
        return named
    room = {"size": new.size, "resource": new.pool.resource, "slots": new.pool.counted_in}
    return structs.replace(named, batch=batch, spare=spare, **room)


def pod_volumes(pod: Pod, volumes: Sequence[Volume]) -> list[PodVolume]:
    own = {use.key for use in pod.claims}
    return [PodVolume(v.claim_key, v.name, v.size) for v in volumes if v.claim_key in own]


def way_back(volume: str) -> list[str]:
    patch = f"kubectl patch pv {volume} -p"
    return [
        f"Volume {volume} is kept. To get it back, free it with "
        f"""{patch} '{{"spec":{{"claimRef":null}}}}' and make a claim with that volumeName.""",
        f"""To delete it: {patch} '{{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}'""",
    ]


def left_behind(step: Step) -> str:
    command = f"extender {step.command}" + f" {step.source}" * (step.command != "rebalance")
    return (
        f"{'Under way' if step.started else 'Reserved'}: {describe(step)}. If `{command}` is not "
        "running, resume it with --execute or release the room with --cancel."
    )
