"""`extender explain`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.explain import Explanation, explain_pod, explain_workloads
from extender.advice.inspection import Inspection
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.fit import applied
from extender.cli.output import say
from extender.cli.verdict_table import show_advice, show_verdicts, tally


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    simulation = Simulation(inspection)
    if arguments.filename:
        explanations = await explain_workloads(simulation, await applied(arguments, simulation))
    else:
        name = arguments.pod.removeprefix("pod/").removeprefix("pods/")
        await simulation.fill(only_for=f"{inspection.namespace}/{name}")
        explanations = [await explain_pod(simulation, inspection.namespace, name)]
    fields = {"pods": explanations, "notes": simulation.notes}
    return output.answer(arguments.output, fields, partial(_show, explanations))


def _show(explanations: list[Explanation]) -> None:
    for number, explanation in enumerate(explanations):
        where = f" (on {explanation.node})" if explanation.node else ""
        headline = f"Pod {explanation.pod}{where}: {tally(explanation.verdicts)}\n"
        say("\n" * bool(number) + headline, "bold green" if explanation.can_run else "bold red")
        if cause := explanation.cause:
            say(f"{cause.reason[0].upper()}{cause.reason[1:]}.", "bold")
            say(f"Waits for {cause.waits_for}. To unblock it: {cause.remedy}.\n")
        show_verdicts(explanation.verdicts)
        for pinned in explanation.pinned_claims:
            say(f"\nThe {pinned['message']}. To free it:\n  {pinned['fix']}", "red")
        if not cause:
            show_advice(explanation.verdicts)
        for note in explanation.notes:
            say(f"\nNote: {note}.", "yellow")
