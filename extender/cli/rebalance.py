"""`extender rebalance`."""

import argparse
from collections.abc import Callable
from typing import Any

from extender.advice.inspection import Inspection
from extender.cli import moves, output
from extender.cli.output import say, text
from extender.kube.quantity import format_bytes
from extender.moves.plan import Plan
from extender.moves.planner import Planner
from extender.moves.rebalance import Rebalance


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    async def plan(planner: Planner) -> Plan:
        delete = arguments.delete_emptydir_data
        return await Rebalance(planner, arguments.above / 100, delete_emptydir_data=delete).run()

    job = moves.Job("rebalance", None, plan, _fields, _show)
    return await moves.perform(job, arguments, inspection)


def _fields(plan: Plan) -> dict[str, Any]:
    migrations = [
        {"claim": volume.claim, "from": step.source, "to": step.target, "size": volume.size}
        for step in plan.steps
        if step.action == "migrate"
        for volume in step.volumes
    ]
    return {"moves": migrations, "pods": moves.results(plan)["pods"], "pools": plan.pools}


def _show(plan: Plan) -> None:
    if plan.steps:
        say(f"Rebalancing takes {len(plan.steps)} step(s).", "bold")
    else:
        say("No move would bring a full pool down, or let a waiting pod run.", "bold")
    table = output.table("Node", "Pool", "Total", "Before", "After")
    for pool in plan.pools:
        shares = (f"{used / pool.total:.0%}" for used in (pool.before, pool.after))
        style = "" if pool.before == pool.after else "bold"
        table.add_row(
            text(pool.node), text(pool.pool), format_bytes(pool.total), *shares, style=style
        )
    output.console().print("", table)
    moves.show_plan(plan)
