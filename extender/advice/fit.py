"""Plays a release's rollout in several of the orders that can happen, and reports the worst."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import numpy as np
from msgspec import structs

from extender.advice.causes import Cause, causes_of
from extender.advice.manifests.workloads import Planned
from extender.advice.simulation import Simulation
from extender.advice.unchecked_space import unchecked_for_new_volumes
from extender.engine.nodes import some
from extender.engine.plugins import NodeFilter, Refusal
from extender.errors import CommandError
from extender.kube.indexes import name_of
from extender.pods.cluster.affinity import AffinityAndTolerations
from extender.pods.cluster.claims import Claim
from extender.pods.cluster.node_filters import SELECTOR
from extender.pods.cluster.pod import Pod
from extender.pods.cluster.pod_spec import PodSpec
from extender.pods.simulation.claim_filters import BINDING
from extender.pods.simulation.placement import Judgement

MOST_TRIALS = 32
MOST_PLACEMENTS = 1000
"""Over all trials, so a large release gets fewer. One of several workloads gets at least two."""
ADVICE = {
    "quota": ("room in a ResourceQuota", "raise the quota, or request less"),
    "admission": ("the API server to accept it", "change the pod, or the policy that refuses it"),
    "rollout": ("an earlier pod of its workload to run", "make room for that pod"),
    "node-name": ("a scheduler to select its claim's node", "use a nodeSelector, not nodeName"),
    "immediate": (
        "its volume to be made on a node where it can run",
        "use a class with volumeBindingMode WaitForFirstConsumer",
    ),
}
"""What a pod waits for and the remedy, for the causes that no scheduler gives."""
_ANYWHERE = PodSpec({}, {}, tolerations='[{"operator":"Exists"}]', tolerates_cordon=True)

OnJudged = Callable[[Pod, Judgement], None]


@dataclass(frozen=True, slots=True)
class Volume:
    claim: str
    nodes: list[str]
    """One for each replica. Empty if no node stores it."""


@dataclass(frozen=True, slots=True)
class Fit:
    pod: str
    node: str | None
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    volumes: list[Volume] = field(default_factory=list)
    at_risk: bool = False
    """It runs in some of the orders that can happen, and not in others."""


async def fit(
    pods: Sequence[Planned], simulation: Simulation, on_judged: OnJudged | None = None
) -> list[Fit]:
    """Leaves the simulation as the reported trial ends. `on_judged` hears of that trial's pods."""
    groups: dict[int, list[Planned]] = {}
    for each in pods:
        groups.setdefault(id(each.controller), []).append(each)
    workloads = list(groups.values())
    if not workloads:
        return []
    new = sum(not each.runs for each in pods)
    may_vary = len(workloads) > 1 or bool(pods[0].controller.storage.immediate)
    count = min(max(MOST_PLACEMENTS // max(new, 1), 2 if may_vary else 1), MOST_TRIALS)
    outcomes = []
    for number in range(count if count > 1 else 0):
        with simulation.trial():
            outcomes.append(await _Trial(workloads, simulation, number).run())
    failures = [sum(not each.node for each in outcome.values()) for outcome in outcomes]
    worst = failures.index(max(failures)) if failures else 0
    shown = await _Trial(workloads, simulation, worst, on_judged).run()
    return [_with_risk(shown[p.pod.key], [each[p.pod.key] for each in outcomes]) for p in pods]


def _with_risk(shown: Fit, others: Sequence[Fit]) -> Fit:
    failed = [each for each in (shown, *others) if not each.node]
    if not failed or len(failed) > len(others):
        return shown
    return replace(shown, at_risk=True, causes=failed[0].causes)


async def judge_planned(
    planned: Planned, simulation: Simulation, extra: Sequence[NodeFilter] = ()
) -> Judgement:
    simulation.advice |= ADVICE
    try:
        return await simulation.judge(planned.pod, [*_own_filters(planned, simulation), *extra])
    except ValueError as error:  # The API server would have refused it.
        raise CommandError(f"pod {planned.pod.key}: {error}") from error


def _own_filters(planned: Planned, simulation: Simulation) -> Iterator[NodeFilter]:
    index, storage = simulation.context.index, simulation.service.volumes.storage
    if planned.refusal:
        yield NodeFilter(index.nowhere(), Refusal("admission", planned.refusal))
    if planned.node:
        why = f"the pod is for node {planned.node}"
        yield NodeFilter(index.only([planned.node]), SELECTOR.refusal(why))
    for claim in simulation.claims.smallest_first(planned.pod):
        yield from _allowed_by_its_class(claim, planned, simulation)
        own = planned.controller.storage.own_class.get(claim.key)
        own = own or storage.classes.get(claim.storage_class)
        unbound = not (claim.volume_name or claim.selected_node)
        if planned.skips_scheduler and unbound and own and own.waits_for_pod:
            why = f"claim {claim.name} binds late, and no scheduler sees a pod with a nodeName"
            yield NodeFilter(index.nowhere(), Refusal("node-name", why))


def _allowed_by_its_class(
    claim: Claim, planned: Planned, simulation: Simulation
) -> Iterator[NodeFilter]:
    """For a claim that is judged under another class, of the same pools."""
    own = planned.controller.storage.own_class.get(claim.key)
    if own and own.topology:
        allowed = simulation.service.volumes.storage.within(own.topology)
        why = f"claim {claim.name}: its StorageClass allows other nodes"
        yield NodeFilter(allowed, BINDING.refusal(why))


def _cause(rule: str, reason: str) -> Cause:
    return Cause(rule, reason, 0, "", *ADVICE[rule], names_nodes=True)


class _Trial:
    """Each controller keeps its own order, and `number` decides how they interleave.

    The first trial takes the workloads as they are written, and the second in reverse. In the next
    ones each workload comes last in turn. The others interleave at random.
    """

    def __init__(
        self,
        workloads: Sequence[Sequence[Planned]],
        simulation: Simulation,
        number: int,
        on_judged: OnJudged | None = None,
    ) -> None:
        self._simulation, self._on_judged, self._number = simulation, on_judged, number
        self._random = Random(number) if number else None
        self._workloads = order = list(workloads)
        if number == 1:
            order.reverse()
        elif 1 < number < len(order) + 2:
            order.append(order.pop(number - 2))
        self._interleaves = number >= len(order) + 2
        self._planned = {each.pod.key: each for pods in order for each in pods}
        self._quotas = order[0][0].controller.quotas.copy()
        self._charged: dict[str, int] = {}
        """By pod: how many of its usages the quotas have taken."""
        self._fits: dict[str, Fit] = {}

    async def run(self) -> dict[str, Fit]:
        """Pods that fail are tried again while others succeed, as they may follow a later one."""
        rollouts = [
            pods[0].controller.rollout.batches(self._delete, self._random)
            for pods in self._workloads
        ]
        queues: dict[int, deque[str]] = {}
        active = list(range(len(rollouts)))
        while active:
            failed: dict[int, deque[str]] = {}
            worth_retrying = False
            while active:
                at = (
                    self._random.choice(active) if self._random and self._interleaves else active[0]
                )
                if at not in queues:
                    queues[at] = deque(next(rollouts[at], ()))
                    worth_retrying |= bool(failed)  # The rollout may have deleted pods.
                elif await self._start(self._planned[key := queues[at].popleft()]):
                    queues[at].extend(next(rollouts[at], ()))
                    worth_retrying |= bool(failed)
                else:
                    failed.setdefault(at, deque()).append(key)
                if not queues[at]:
                    active.remove(at)
            if worth_retrying:
                queues |= failed
                active = sorted(failed)
        for pods in self._workloads:
            await self._finish(pods)
        return self._fits

    def _delete(self, pod: Pod) -> None:
        self._simulation.delete(pod)
        self._quotas.release_pod(pod.key)

    async def _start(self, planned: Planned) -> bool:
        """Create the pod and schedule it. Returns whether it runs."""
        pod, simulation = planned.pod, self._simulation
        simulation.inspection.progress.text = (
            f"placing pod {len(self._fits)} of {len(self._planned)}, in order {self._number + 1}"
        )
        if planned.refusal:
            return await self._not_created(planned, _cause("admission", planned.refusal))
        for usage in planned.usages[self._charged.setdefault(pod.key, 0) :]:
            if why := self._quotas.charge(pod.namespace, usage):
                return await self._not_created(planned, _cause("quota", why))
            self._charged[pod.key] += 1
        if simulation.context.pods.get(pod.key) is not pod:
            simulation.assume(pod)
        judgement = await judge_planned(planned, simulation)
        if judgement.passes and (stray := await self._stray_volume(planned, judgement)):
            judgement = await judge_planned(planned, simulation, [stray])
        if self._on_judged:
            self._on_judged(pod, judgement)
        if judgement.passes:
            node = simulation.place(pod, judgement, self._random)
            storage = simulation.service.volumes.storage
            notes = [*judgement.notes, *unchecked_for_new_volumes(judgement, [node], storage)]
            self._fits[pod.key] = Fit(pod.key, node, [], notes, self._volumes(pod))
        else:
            causes = causes_of(judgement, simulation, pod)
            self._fits[pod.key] = Fit(pod.key, None, causes, judgement.notes)
        return judgement.passes

    async def _stray_volume(self, planned: Planned, judgement: Judgement) -> NodeFilter | None:
        """An Immediate class may put a volume on any node with room. The first trial is lucky."""
        pod, simulation = planned.pod, self._simulation
        immediate = [
            claim
            for claim in simulation.claims.smallest_first(pod)
            if claim.key in planned.controller.storage.immediate and not claim.selected_node
        ]
        if not immediate or not self._number:
            return None
        uses = tuple(use for use in pod.claims if use.key == immediate[0].key)
        volume_alone = structs.replace(
            pod,
            spec=_ANYWHERE,
            claims=uses,
            labels={},
            annotations={},
            affinity=AffinityAndTolerations(),
        )
        allowed = _allowed_by_its_class(immediate[0], planned, simulation)
        with_room = (await simulation.judge(volume_alone, allowed)).decision.passed
        index, unusable = simulation.context.index, with_room & ~judgement.decision.passed
        if some(unusable):
            where = f"on {index.names[int(np.argmax(unusable))]}, where the pod cannot run"
        elif immediate[1:] and np.count_nonzero(with_room) > 1:
            where = f"on another node than that of claim {immediate[1].name}"
        else:
            return None
        why = f"claim {immediate[0].name} binds at once, and its volume may be made {where}"
        return NodeFilter(index.nowhere(), Refusal("immediate", why))

    async def _not_created(self, planned: Planned, cause: Cause) -> bool:
        self._fits[planned.pod.key] = Fit(planned.pod.key, None, [cause])
        if self._on_judged:
            nowhere = self._simulation.context.index.nowhere()
            refusal = NodeFilter(nowhere, Refusal(cause.rule, cause.reason))
            self._on_judged(planned.pod, await judge_planned(planned, self._simulation, [refusal]))
        return False

    async def _finish(self, pods: Sequence[Planned]) -> None:
        """Account for the pods that stay as they are, and those that the rollout never reaches."""
        tried = (self._fits.get(each.pod.key) for each in pods)
        stuck = next((each for each in tried if each and not each.node), None)
        for planned in (each for each in pods if each.pod.key not in self._fits):
            pod = planned.pod
            if not planned.runs:
                why = f"it is not created until {name_of(stuck.pod) if stuck else 'another'} runs"
                await self._not_created(planned, _cause("rollout", why))
                continue
            self._fits[pod.key] = Fit(pod.key, pod.node, volumes=self._volumes(pod))
            if self._on_judged:
                with self._simulation.trial():
                    self._on_judged(
                        pod, await self._simulation.judge(self._simulation.unassign(pod))
                    )

    def _volumes(self, pod: Pod) -> list[Volume]:
        claims = filter(None, (self._simulation.context.claims.get(use.key) for use in pod.claims))
        return [Volume(each.key, list(self._simulation.volumes.nodes_of(each))) for each in claims]
