"""`extender pending`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.blocked_workloads import BlockedWorkload, blocked_workloads
from extender.advice.causes import in_words
from extender.advice.inspection import Inspection
from extender.advice.pending import Group, Waiting, grouped, pending
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.output import say, text

MOST_ROWS = 5


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    simulation = Simulation(inspection)
    await simulation.fill()
    namespace = "" if arguments.all_namespaces else inspection.namespace
    waiting = await pending(simulation, namespace)
    groups = grouped(waiting)
    blocked = await blocked_workloads(inspection, namespace, simulation.notes)
    fields = {"pods": waiting, "groups": groups, "workloads": blocked, "notes": simulation.notes}
    show = partial(_show, namespace, waiting, groups, blocked)
    return output.answer(arguments.output, fields, show)


def _show(
    namespace: str, waiting: list[Waiting], groups: list[Group], blocked: list[BlockedWorkload]
) -> None:
    _show_pods(waiting, groups)
    if blocked:
        subject = (
            "workload cannot create its" if len(blocked) == 1 else "workloads cannot create their"
        )
        say("\n" * bool(waiting) + f"{len(blocked)} {subject} pods.\n", "bold")
        table = output.table("Workload", "Missing", "Why")
        for each in blocked:
            table.add_row(
                text(f"{each.kind} {each.workload}"), str(each.missing), text(each.reason)
            )
        output.console().print(table)
    elif not waiting:
        say(
            f"No pod waits in {namespace}; -A looks in all namespaces."
            if namespace
            else "No pod waits."
        )


def _show_pods(waiting: list[Waiting], groups: list[Group]) -> None:
    first_causes = {each.pod: each.causes[:1] for each in waiting}
    for number, group in enumerate(groups):
        count = len(group.pods)
        headline = f"{count} {'pod waits' if count == 1 else 'pods wait'} for {group.waits_for}"
        say(
            "\n" * bool(number)
            + f"{headline}. To free {'it' if count == 1 else 'them'}: {group.remedy}.\n",
            "bold",
        )
        table = output.table("Pod", "Nearest miss")
        for pod in group.pods[:MOST_ROWS]:
            table.add_row(text(pod), text(in_words(first_causes[pod])))
        if count > MOST_ROWS:
            table.add_row(f"{count - MOST_ROWS} more", "-o json has each")
        output.console().print(table)
