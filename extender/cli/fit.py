"""`extender fit`."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from extender.advice.causes import in_words
from extender.advice.fit import Fit, fit
from extender.advice.inspection import Inspection
from extender.advice.manifests.documents import documents_at
from extender.advice.manifests.objects import contents_of
from extender.advice.manifests.workloads import Workload, apply
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.output import say, text
from extender.engine.messages import some_of

ONE_WAY = "This is one way that the pods may land. kube-scheduler breaks ties at random."


async def applied(arguments: argparse.Namespace, simulation: Simulation) -> list[Workload]:
    """The files come first, so that a mistake in them is named at once."""
    progress = simulation.inspection.progress
    progress.text = "reading the manifests"
    contents = contents_of(documents_at(arguments.filename, recursive=arguments.recursive))
    await simulation.fill()
    simulation.notes[:0] = contents.notes
    return apply(contents, simulation)


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    simulation = Simulation(inspection)
    workloads = await applied(arguments, simulation)
    fits = await fit([pod for each in workloads if not each.idle for pod in each.pods], simulation)
    all_fit = all(each.node for each in fits)
    fields = {"fits": all_fit, "pods": fits, "notes": [*simulation.notes, ONE_WAY]}
    return output.answer(arguments.output, fields, partial(_show, fits), status=int(not all_fit))


def _show(fits: list[Fit]) -> None:
    fitting = sum(bool(each.node) for each in fits)
    say(
        f"{fitting} of {len(fits)} pods fit\n", "bold green" if fitting == len(fits) else "bold red"
    )
    table, noted = output.table("Pod", "Node", "Why not"), defaultdict(list)
    for each in fits:
        table.add_row(
            text(each.pod),
            text(each.node or "none", "" if each.node else "red"),
            text(in_words(each.causes)),
        )
        for note in each.notes:
            noted[note].append(each.pod)
    output.console().print(table)
    for note, pods in noted.items():
        say(f"\n{some_of(pods, 3)}: {note}.", "yellow")
