"""`extender capacity --survive 1`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.inspection import Inspection
from extender.cli import moves, output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.kube.quantity import format_bytes
from extender.moves.survival import NOTE, Loss, unabsorbed


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    planner = await moves.planner_for(inspection, "recover")
    losses = unabsorbed(planner)
    fields = {"unabsorbed": losses, "notes": [*planner.plan.notes, NOTE]}
    return output.answer(arguments.output, fields, partial(_show, losses), int(bool(losses)))


def _show(losses: list[Loss]) -> None:
    if not losses:
        say("The other nodes could absorb the loss of any one node.", "bold green")
        return
    say(
        f"The loss of {some_of([each.node for each in losses])} could not be absorbed.",
        "bold red",
    )
    table = output.table("Node", "Missing", "No place for")
    for each in losses:
        missing = [f"{format_bytes(size)} of {pool}" for pool, size in each.missing_bytes.items()]
        missing += [f"{each.missing_cpu_millis / 1000:g} CPUs"] * bool(each.missing_cpu_millis)
        missing += [f"{format_bytes(each.missing_memory)} of memory"] * bool(each.missing_memory)
        what = ", ".join(missing) or "a node that its pods' rules allow"
        table.add_row(text(each.node), text(what), text(some_of(each.pods or each.claims)))
    output.console().print("", table)
