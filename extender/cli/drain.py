"""`extender drain`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.inspection import Inspection
from extender.cli import moves, output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.errors import CommandError
from extender.kube.resources import NODES
from extender.kube.selectors import parse_selector, read_labels
from extender.kube.store import key_of
from extender.moves.drain import Drain
from extender.moves.plan import Plan
from extender.moves.reboot import Reboot, plan_reboots
from extender.moves.survey import list_all


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    nodes, consent = await _nodes(arguments, inspection), moves.consent_of(arguments, inspection)
    if arguments.reboot:
        planner = await moves.planner_for(inspection, "drain")
        reboots = await plan_reboots(planner, nodes)
        status = int(any(each.obstacles for each in reboots))
        fields = {"reboots": reboots, "notes": planner.plan.notes}
        return output.answer(arguments.output, fields, partial(_show_reboots, reboots), status)

    def show(plan: Plan) -> None:
        say(f"Draining {some_of(nodes)}: {moves.summary(plan)}.", "bold")
        moves.show_plan(plan)

    job = moves.Job(
        "drain",
        nodes,
        lambda planner: Drain(planner, nodes, consent).run(),
        lambda plan: {"node": nodes[0], "nodes": nodes, **moves.results(plan)},
        show,
    )
    return await moves.perform(job, arguments, inspection)


async def _nodes(arguments: argparse.Namespace, inspection: Inspection) -> list[str]:
    if bool(arguments.nodes) == (arguments.selector is not None):
        raise CommandError("give either the names of nodes or --selector")
    if arguments.nodes:
        return list(dict.fromkeys(map(moves.node_name, arguments.nodes)))
    try:
        selector = parse_selector(arguments.selector)
    except ValueError as error:
        raise CommandError(f"--selector: {error}") from error
    if not selector.requirements:
        raise CommandError("--selector is empty, and would match every node")
    listed = await list_all(inspection.client, NODES)
    if nodes := sorted(key_of(each.data) for each in listed if selector.matches(read_labels(each))):
        return nodes
    raise CommandError(f"no node matches {arguments.selector}")


def _show_reboots(reboots: list[Reboot]) -> None:
    say("Take the nodes one at a time, in this order. Data stays. Nothing was changed.", "bold")
    table = output.table("Node", "Pods that move", "Down meanwhile", "Allowed")
    for each in reboots:
        allowed = text("\n".join(each.obstacles), "red") if each.obstacles else text("yes", "green")
        table.add_row(text(each.node), str(len(each.moves)), text("\n".join(each.down)), allowed)
    output.console().print("", table)
