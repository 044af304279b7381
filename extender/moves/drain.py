"""Plans how to empty live nodes of pods and data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from extender.engine.spelling import suggestion
from extender.errors import CommandError
from extender.moves.hwameistor import EVICTOR_LABEL, EVICTOR_OFF
from extender.moves.inventory import Unit
from extender.moves.plan import Plan, PodResult
from extender.moves.planner import STAYING, Planner, Refused, pod_volumes
from extender.pods.cluster.pod import Pod


@dataclass(frozen=True, slots=True)
class Consent:
    """What the operator has agreed to lose."""

    rebuild: Collection[str] = ()
    """Claims."""
    delete_emptydir_data: bool = False


def check_exist(planner: Planner, nodes: Sequence[str]) -> None:
    known = planner.context.nodes
    for node in nodes:
        if not known.get(node):
            hint = suggestion(node, (name for name, _ in known.items()), most=None)
            raise CommandError(f"there is no node {node}{hint}")


def check_named(planner: Planner, consent: Consent) -> None:
    under_way = {each.claim for step in planner.recorded for each in step.volumes}
    for key in consent.rebuild:
        if not planner.context.claims.get(key) and key not in under_way:
            raise CommandError(f"--rebuild: there is no claim {key}")


def warn_of_evictor(planner: Planner, node: str) -> None:
    record = planner.context.nodes.get(node)
    has_replicas = any(planner.driver.batch_of(each.handle) for each in planner.inventory.on(node))
    if record and has_replicas and record.labels.get(EVICTOR_LABEL) != EVICTOR_OFF:
        planner.plan.notes.append(
            f"If HwameiStor's evictor is installed, a cordon makes it migrate every replica on "
            f"{node}, without regard to CPU. This stops it, and --execute does so by itself: "
            f"kubectl label node {node} {EVICTOR_LABEL}={EVICTOR_OFF} --overwrite"
        )


def leaving(planner: Planner, node: str) -> list[Pod]:
    """The pods on the node that can be evicted, the most important first."""
    pods = [pod for pod in planner.simulation.model.pods_on(node) if pod.owner_kind not in STAYING]
    return sorted(pods, key=lambda pod: (-pod.priority, pod.key))


def refuse(
    planner: Planner, pods: Sequence[Pod], unit: Unit | None, outcome: str, *why: Refused
) -> None:
    causes = next((each.causes for each in why if each.causes), ())
    notes, volumes = [each.reason for each in why if each.reason], unit.volumes if unit else ()
    for pod in pods:
        own = pod_volumes(pod, volumes)
        planner.plan.pods[pod.key] = PodResult(pod.key, outcome, None, own, [], causes, [*notes])
    if unit:
        for volume in volumes:
            planner.set_result(volume, unit.node, outcome, causes=causes, notes=[*notes])


class Drain:
    def __init__(self, planner: Planner, nodes: Sequence[str], consent: Consent) -> None:
        self._planner = planner
        self._nodes = nodes
        self._consent = consent
        self._syncing: dict[str, list[str]] = {}
        """By claim: the nodes of its mirrors that are behind."""

    async def run(self) -> Plan:
        planner, nodes = self._planner, self._nodes
        check_exist(planner, nodes)
        planner.adopt(nodes)
        check_named(planner, self._consent)
        planner.empty(nodes)
        originals = {pod.key: pod for node in nodes for pod in leaving(planner, node)}
        for node in nodes:
            self._prepare(node)
        # A pod that found no node may have to follow one that has moved since.
        planned = -1
        while planned < (planned := len(planner.plan.steps)):
            await self._move_pods()
        for node in nodes:
            await self._move_other_volumes(node)
        await self._check_evictions(originals)
        plan = planner.plan
        stuck = [f"pod {p.pod}" for p in plan.pods.values() if p.outcome == "nowhere"]
        stuck += (f"claim {v.claim}" for v in plan.volumes.values() if v.outcome == "nowhere")
        plan.obstacles += (f"{each} has nowhere to go" for each in dict.fromkeys(stuck))
        return plan

    def _prepare(self, node: str) -> None:
        planner = self._planner
        warn_of_evictor(planner, node)
        planner.simulation.cordon(node)
        for pod in planner.simulation.model.pods_on(node):
            if why := STAYING.get(pod.owner_kind):
                planner.plan.pods[pod.key] = PodResult(pod.key, "stays", node, notes=[why])
        for volume in planner.inventory.on(node):
            if not volume.claim:
                why = "it has no claim, so nothing moves it; its data is lost with the node"
                planner.set_result(volume, node, "stays", notes=[why])
            elif behind := planner.driver.assume_synced(volume.handle):
                self._syncing[volume.claim.key] = behind
        for step in planner.recorded:
            for each in step.volumes if step.started and step.source == node else ():
                if volume_here := planner.inventory.by_claim.get(each.claim):
                    planner.set_result(volume_here, node, "under-way", step.target)
        listed = {name for pool in planner.storage.pools_on(node).values() for name in pool.listed}
        for name in listed.intersection(planner.driver.unreadable()):
            planner.plan.obstacles.append(f"volume {name} is on {node}, and cannot be read")
        if node in planner.survey.not_ready:
            planner.plan.obstacles.append(f"{node} is not Ready; see `extender recover`")

    def _units(self, node: str) -> list[Unit]:
        """Those that no step covers yet."""
        results = self._planner.plan.volumes
        settled = {key for key, each in results.items() if each.outcome != "nowhere"}
        return [
            Unit(node, rest, unit.pods)
            for unit in self._planner.inventory.units(node)
            if not any(self._is_under_way(each.name, node) for each in unit.volumes)
            and (rest := [each for each in unit.volumes if (each.name, node) not in settled])
        ]

    def _is_under_way(self, volume: str, node: str) -> bool:
        result = self._planner.plan.volumes.get((volume, node))
        return result is not None and result.outcome == "under-way"

    async def _move_pods(self) -> None:
        """Pods with data go first: they have few places to go, and the others cannot be steered."""
        planner = self._planner
        units = [unit for node in self._nodes for unit in self._units(node) if unit.pods]
        units.sort(key=lambda u: (not planner.reserved_target(u), -u.pods[0].priority, -u.size))
        # A member that is down may need its step to come back, and the others wait until it has.
        up = {p.key for unit in units for p in unit.pods if await planner.is_healthy(p)}
        units.sort(key=lambda unit: all(pod.key in up for pod in unit.pods))
        for unit in units:
            # A waiting pod whose mirror is on two of the nodes has moved with the first.
            if all(planner.context.pods.get(pod.key) == pod for pod in unit.pods):
                await self._move_with_data(unit)
        for node in self._nodes:
            with_data = {pod.key for unit in planner.inventory.units(node) for pod in unit.pods}
            for pod in leaving(planner, node):
                if pod.live and pod.key not in with_data and (why := await planner.evict([pod])):
                    refuse(planner, [pod], None, "nowhere", why)

    async def _move_with_data(self, unit: Unit) -> None:
        planner = self._planner
        movable = [pod for pod in unit.pods if pod.owner_kind not in STAYING]
        mirrored = all(planner.has_mirror(each, unit.node) for each in unit.volumes)
        if mirrored and movable == unit.pods and not await planner.evict(movable, unit):
            return
        if not (why := await planner.migrate(unit)):
            return
        whys = [why]
        # Data is given up only if it cannot be carried, and never for want of room.
        named = any(each.claim_key in self._consent.rebuild for each in unit.volumes)
        hopeless = any(planner.driver.never_moves(each.handle) for each in unit.volumes)
        if why.reason and (named or hopeless) and movable == unit.pods:
            if not (why_not := await planner.rebuild(unit, self._consent.rebuild)):
                return
            whys.append(why_not)
        refuse(planner, movable, unit, "nowhere", *whys)

    async def _move_other_volumes(self, node: str) -> None:
        """Those with no pod, and mirrors' replicas whose pod runs elsewhere by now."""
        planner = self._planner
        units = [unit for unit in self._units(node) if not unit.pods]
        for unit in sorted(units, key=lambda u: (not planner.reserved_target(u), -u.size)):
            if why := await planner.migrate(unit):
                refuse(planner, [], unit, "nowhere", why)

    async def _check_evictions(self, originals: dict[str, Pod]) -> None:
        planner, delete = self._planner, self._consent.delete_emptydir_data
        for key, pod in originals.items():
            if not pod.live or not (result := planner.plan.pods.get(key)):
                continue
            if why := await planner.why_not_evicted(pod, delete_emptydir_data=delete):
                result.notes.append(why)
                planner.plan.obstacles.append(f"pod {key}: {why}")
            elif waiting := [b.key for b in planner.survey.budgets_of(pod) if not b.allowed]:
                result.notes.append(f"waits until PodDisruptionBudget {waiting[0]} allows it")
            if behind := [node for use in pod.claims for node in self._syncing.get(use.key, ())]:
                result.notes.append(f"waits for the mirror on {behind[0]} to sync")
