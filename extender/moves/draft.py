"""A plan in the making, with the simulated cluster as its steps so far would leave it."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from msgspec import structs

from extender.engine.decision import IN_ITS_TURN, Decision
from extender.engine.nodes import some
from extender.engine.plugins import NodeFilter, PluginResult
from extender.kube.store import Store
from extender.moves.hwameistor import HwameiStorVolumes
from extender.moves.inventory import Inventory, Unit, Volume
from extender.moves.plan import Plan, PodVolume, VolumeResult, describe
from extender.moves.survey import Survey, is_ready
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.pod import Pod
from extender.pods.simulation.placement import Judgement, PodSimulation
from extender.pods.volumes.move_records import Action, Step, StepPod, StepVolume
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


class Draft:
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
        self._emptied: Collection[str] = ()
        self._undo: list[tuple[Store[Any], str, Any]] = []
        for store in self.context.cache.stores.values():
            store.subscribe(partial(self._remember, store))

    def empty(self, nodes: Collection[str]) -> None:
        """Name the nodes that the plan is to empty."""
        self._emptied = nodes
        self.closed.update(nodes)

    def explain(self, judgement: Judgement) -> Sequence[Any]:
        """Why no node passes. Those that are being emptied are not counted."""
        decision, staying = judgement.decision, ~self.context.index.only(self._emptied)
        if some(others := decision.offered & staying):
            decision = Decision(others, decision.results, IN_ITS_TURN)
        else:
            why = CORDON.refusal("it is being emptied, and the cluster has no other node")
            result = PluginResult()
            result.filters.append(NodeFilter(staying, why))
            decision = Decision(decision.offered, [result])
        return self._explain(replace(judgement, decision=decision))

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

    def has_mirror(self, volume: Volume, node: str) -> bool:
        """On another node, dead or alive. What an aborted migration has left is no mirror."""
        placed = self.storage.placed_volume(volume.handle)
        return placed is not None and placed.movable and bool(set(placed.nodes) - {node})

    async def is_healthy(self, pod: Pod) -> bool:
        manifest = await self.survey.manifest(pod)
        node = manifest.child("spec").text("nodeName")
        alive = bool(self.context.nodes.get(node)) and node not in self.survey.not_ready
        return pod.live and alive and is_ready(manifest)

    def as_new(self, volume: Volume) -> NewVolume | None:
        """What its driver would make for a claim of the same class and size."""
        claim = volume.claim
        return self.new_volume(structs.replace(claim, size=volume.size)) if claim else None

    def new_volume(self, claim: Claim) -> NewVolume | None:
        return self.simulation.service.volumes.planner.planned_volume(claim, from_source=False)

    def stop(self, pods: Sequence[Pod], unit: Unit | None) -> list[Pod]:
        """Returns them as their controllers would make them again."""
        for volume in unit.volumes if unit else ():
            self.driver.assume_detached(volume.handle, unit.node if unit else "")
        waiting = []
        for pod in pods:
            annotations = pod.annotations if self.is_ours(pod) else {}  # Only we read them.
            anew = structs.replace(pod, live=True, deleting=False, annotations=annotations)
            waiting.append(self.simulation.unassign(anew))
        if any(use.ephemeral for pod in pods for use in pod.claims):
            self.simulation.volumes.vacate("", waiting)
        return waiting

    def is_ours(self, pod: Pod) -> bool:
        return self.context.is_ours(pod)

    def away_from(self, source: str) -> NodeFilter:
        """Even a pod that tolerates a cordon is meant to leave."""
        closed = self.context.index.only([source, *self.closed])
        return NodeFilter(~closed, CORDON.refusal("the node is being emptied, or is not Ready"))

    def uncordoned(self) -> NodeFilter:
        """Data goes to no cordoned node, even if its pod would: that node may be emptied next."""
        cordoned = [name for name, node in self.context.nodes.items() if node.cordoned]
        return NodeFilter(~self.context.index.only(cordoned), CORDON.refusal("it is cordoned"))

    def only_on(self, node: str) -> NodeFilter:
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


def other_scheduler(pod: Pod) -> str:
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


def left_behind(step: Step) -> str:
    command = f"extender {step.command}" + f" {step.source}" * (step.command != "rebalance")
    return (
        f"{'Under way' if step.started else 'Reserved'}: {describe(step)}. If `{command}` is not "
        "running, resume it with --execute or release the room with --cancel."
    )
