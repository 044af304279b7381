"""Plans what becomes of the pods of a node that is NotReady or deleted."""

from collections.abc import Sequence

from extender.errors import CommandError
from extender.moves.drain import Consent, check_exist, check_named, leaving, refuse
from extender.moves.inventory import Unit, Volume
from extender.moves.plan import Plan
from extender.moves.planner import STAYING, Planner, Refused
from extender.pods.cluster.pod import Pod


async def plan_recovery(planner: Planner, node: str, consent: Consent) -> Plan:
    planner.adopt([node])
    check_named(planner, consent)
    if not planner.context.nodes.get(node):
        if not (planner.inventory.on(node) or leaving(planner, node) or planner.recorded):
            check_exist(planner, [node])
    elif node not in planner.survey.not_ready:
        hint = "to empty a live node, use `extender drain`"
        if planner.recorded:
            hint = f"`extender recover {node} --cancel` releases what its recovery has reserved"
        raise CommandError(f"node {node} is Ready; {hint}")
    planner.empty([node])
    started = {v.volume for step in planner.recorded if step.started for v in step.volumes}
    for volume in planner.inventory.on(node):
        mirrors = sorted(set(planner.inventory.nodes_of(volume)) - planner.closed)
        if mirrors and planner.has_mirror(volume, node):
            note = "it has one replica fewer, and HwameiStor cannot migrate a dead one"
            planner.set_result(volume, node, "mirrored", mirrors[0], notes=[note])
        else:
            planner.set_result(volume, node, "under-way" if volume.name in started else "waits")
    under_way = {v.claim for step in planner.recorded if step.started for v in step.volumes}
    units = [unit for unit in planner.inventory.units(node) if unit.pods]
    with_data = {pod.key for unit in units for pod in unit.pods}
    # Pods with data go first, since they have few places to go.
    for unit in sorted(units, key=lambda each: _in_order(planner, each.pods[0])):
        staying = any(pod.owner_kind in STAYING for pod in unit.pods)
        if not staying and under_way.isdisjoint(each.claim_key for each in unit.volumes):
            await _recover(planner, unit, consent)
    others = [pod for pod in leaving(planner, node) if pod.key not in with_data]
    for pod in sorted(others, key=lambda each: (-each.priority, _in_order(planner, each))):
        if why := await _why_not_replaced(planner, [pod]) or await planner.evict([pod]):
            refuse(planner, [pod], None, "waits", why)
    await _advise_on_waiting_volumes(planner, node, units)
    return planner.plan


async def _advise_on_waiting_volumes(planner: Planner, node: str, units: Sequence[Unit]) -> None:
    rebuildable = {v for u in units if await planner.could_be_rebuilt(u) for v in u.volumes}
    results = {each: planner.plan.volumes[each.name, node] for each in planner.inventory.on(node)}
    waiting = [volume for volume, result in results.items() if result.outcome == "waits"]
    for volume in waiting:
        results[volume].notes.insert(0, _way_out(planner, volume, node, volume in rebuildable))
    if waiting and planner.context.nodes.get(node):
        planner.plan.notes.append(
            f"Do not delete Node {node} while a volume waits for it, unless you can do without "
            "that data: some drivers delete a node's volumes with it."
        )


def _way_out(planner: Planner, volume: Volume, node: str, rebuildable: bool) -> str:
    nodes = planner.inventory.nodes_of(volume)
    if planner.has_mirror(volume, node):
        return f"its only copies are on {', '.join(nodes)}; repair one of those nodes"
    if nodes[1:]:
        return f"a migration that did not finish left replicas on {', '.join(nodes)}; run doctor"
    repair = f"its only copy is on {node}; repair the node"
    if not volume.claim:
        return f"{repair} if you need it, though no claim uses it"
    how = f"with --rebuild {volume.claim_key}" if rebuildable else "by deleting the claim"
    return f"{repair}, or give it up {how}"


def _without_live_mirror(planner: Planner, unit: Unit) -> Unit:
    results = planner.plan.volumes
    volumes = [each for each in unit.volumes if results[each.name, unit.node].outcome != "mirrored"]
    return Unit(unit.node, volumes, unit.pods)


def _in_order(planner: Planner, pod: Pod) -> tuple[str, int]:
    member = planner.survey.as_member(pod)
    return (pod.key.rpartition("-")[0], member.ordinal) if member else (pod.key, 0)


async def _why_not_replaced(planner: Planner, pods: Sequence[Pod]) -> Refused | None:
    """Such a step would never end, and would hold up those of every other workload."""
    for pod in pods:
        if not pod.owner_kind:
            return Refused("no controller would make it again")
        member = planner.survey.as_member(pod)
        for key in member.predecessors if member and member.is_wanted else ():
            planned, other = planner.plan.pods.get(key), planner.context.pods.get(key)
            if not (planned and planned.node) and not (other and await planner.is_healthy(other)):
                return Refused(f"its StatefulSet makes no new pod until {key} is Ready")
    return None


async def _recover(planner: Planner, unit: Unit, consent: Consent) -> None:
    lost = _without_live_mirror(planner, unit)
    mirrored = not lost.volumes
    # A pod that is waiting already needs no replacement in order to start on its mirror.
    replaced = [pod for pod in unit.pods if pod.node or not mirrored or not pod.owner_kind]
    why = await _why_not_replaced(planner, replaced)
    if not why and not mirrored:
        why = await planner.rebuild(unit, consent.rebuild)
    elif not why and not (why := await planner.evict(unit.pods, unit)):
        for pod in unit.pods:
            planner.plan.pods[pod.key].outcome = "fails-over"
    if why:  # A volume with a live mirror is never given up, even if its pod cannot run there.
        refuse(planner, unit.pods, lost, "waits", why)
