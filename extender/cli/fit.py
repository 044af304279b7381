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
from extender.advice.manifests.workloads import Release, Workload, apply
from extender.advice.simulation import UNCHECKED, Simulation
from extender.cli import output
from extender.cli.output import ended, say, text
from extender.engine.messages import some_of
from extender.kube.indexes import name_of

DOES_NOT_FIT, NOT_ALL_JUDGED = 1, 3
"""Exit statuses. 2 is a mistake on the command line."""
UNCHECKED_OF_A_RELEASE = (
    "Not checked: preemption, other waiting pods, attach limits, "
    "and free space in storage that has no known pool."
)
ONE_WAY = (
    "Pods can start in many orders, and this shows the worst that was tried. "
    "Where nodes rank equally, kube-scheduler may pick another."
)


async def _release(arguments: argparse.Namespace, simulation: Simulation) -> Release:
    """The files come first, so that a mistake in them is named at once."""
    progress = simulation.inspection.progress
    progress.text = "reading the manifests"
    contents = contents_of(documents_at(arguments.filename, recursive=arguments.recursive))
    await simulation.fill()
    others = (UNCHECKED_OF_A_RELEASE if each == UNCHECKED else each for each in simulation.notes)
    simulation.notes = [*contents.notes, *others]
    return await apply(contents, simulation)


async def applied(arguments: argparse.Namespace, simulation: Simulation) -> list[Workload]:
    """For explain, which gives the rest of the verdict as notes."""
    release = await _release(arguments, simulation)
    simulation.notes[:0] = _findings(release)
    return release.workloads


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    simulation = Simulation(inspection)
    release = await _release(arguments, simulation)
    pods = [pod for each in release.workloads if not each.idle for pod in each.pods]
    fits = await fit(pods, simulation)
    if release.claims or not all(each.node for each in fits):
        status = DOES_NOT_FIT
    else:
        status = NOT_ALL_JUDGED if release.unjudged else 0
    fields = {
        "fits": not status,
        "pods": fits,
        "claims": release.claims,
        "unjudged": release.unjudged,
        "notes": [*simulation.notes, ONE_WAY],
    }
    return output.answer(arguments.output, fields, partial(_show, fits, release, status), status)


def _findings(release: Release) -> list[str]:
    return [
        *(f"Claim {each.claim}: {each.reason}." for each in release.claims),
        *(f"Not judged: {each}." for each in release.unjudged),
    ]


def _show(fits: list[Fit], release: Release, status: int) -> None:
    headline = f"{sum(bool(each.node) for each in fits)} of {len(fits)} pods fit"
    if at_risk := [each.pod for each in fits if each.at_risk]:
        headline += f" in the worst order; at risk: {some_of(at_risk, 3)}"
    if release.claims:
        headline += ", and a claim cannot grow"
    elif status == NOT_ALL_JUDGED:
        headline += ", but not all of the release could be judged"
    colour = {0: "green", DOES_NOT_FIT: "red", NOT_ALL_JUDGED: "yellow"}[status]
    say(f"{headline}\n", f"bold {colour}")
    table, noted = output.table("Pod", "Node", "Volumes", "Why not"), defaultdict(list)
    for each in fits:
        volumes = (f"{name_of(v.claim)}: {some_of(v.nodes, 4)}" for v in each.volumes if v.nodes)
        table.add_row(
            text(each.pod),
            text(each.node or "none", "" if each.node else "red"),
            text("\n".join(volumes)),
            text("in some orders, " * each.at_risk + in_words(each.causes)),
        )
        for note in each.notes:
            noted[note].append(each.pod)
    if fits:
        output.console().print(table)
    for note, pods in noted.items():
        say(f"\n{some_of(pods, 3)}: {ended(note)}", "yellow")
    for finding in _findings(release):
        say(f"\n{finding}", colour)
