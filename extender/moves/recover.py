"""Plans what becomes of the pods of a node that is NotReady or deleted."""

from extender.errors import CommandError
from extender.moves.drain import Consent, check_exist, check_named, leaving, refuse
from extender.moves.inventory import Unit
from extender.moves.plan import Plan
from extender.moves.planner import STAYING, Planner, Refused

_BARE = "no controller would make it again"


async def plan_recovery(planner: Planner, node: str, consent: Consent) -> Plan:
    planner.adopt([node])
    check_named(planner, consent)
    if not planner.context.nodes.get(node):
        if not (planner.inventory.on(node) or leaving(planner, node) or planner.recorded):
            check_exist(planner, [node])
    elif node not in planner.survey.not_ready:
        raise CommandError(f"node {node} is Ready; to empty a live node, use `extender drain`")
    planner.closed.add(node)
    for volume in planner.inventory.on(node):
        mirrors = sorted(set(planner.inventory.nodes_of(volume)) - planner.closed)
        if mirrors and planner.has_mirror(volume, node):
            note = "it has one replica fewer, and HwameiStor cannot migrate a dead one"
            planner.set_result(volume, node, "mirrored", mirrors[0], notes=[note])
        else:
            planner.set_result(volume, node, "waits")
    under_way = {v.claim for step in planner.recorded if step.started for v in step.volumes}
    units = [unit for unit in planner.inventory.units(node) if unit.pods]
    with_data = {pod.key for unit in units for pod in unit.pods}
    for unit in sorted(units, key=lambda each: each.pods[0].key):
        staying = any(pod.owner_kind in STAYING for pod in unit.pods)
        if not staying and under_way.isdisjoint(each.claim_key for each in unit.volumes):
            await _recover(planner, unit, consent)
    for pod in leaving(planner, node):
        if pod.key not in with_data:
            why = Refused(_BARE) if not pod.owner_kind else await planner.evict([pod])
            if why:
                refuse(planner, [pod], None, "waits", why)
    return planner.plan


async def _recover(planner: Planner, unit: Unit, consent: Consent) -> None:
    mirrored = all(
        planner.plan.volumes[each.name, unit.node].outcome == "mirrored" for each in unit.volumes
    )
    if not all(pod.owner_kind for pod in unit.pods):
        why: Refused | None = Refused(_BARE)
    elif not mirrored:
        why = await planner.rebuild(unit, consent.rebuild)
    elif not (why := await planner.evict(unit.pods, unit)):
        for pod in unit.pods:
            planner.plan.pods[pod.key].outcome = "fails-over"
    if why:  # A volume with a live mirror is never given up, even if its pod cannot run there.
        refuse(planner, unit.pods, None if mirrored else unit, "waits", why)
