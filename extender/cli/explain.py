"""`extender explain`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.causes import in_words
from extender.advice.explain import Explanation, explain_pod, explain_workloads
from extender.advice.inspection import Inspection
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.fit import applied
from extender.cli.output import ended, say
from extender.cli.verdict_table import show_verdicts, tally

SCORE = (
    "Score is how the extender ranks the nodes that pass, from 0 to 10; higher is better. "
    "kube-scheduler adds its own scores."
)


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
        if number:
            say("")
        _show_cause(explanation)
        show_verdicts(explanation.verdicts)
        for note in explanation.notes:
            say(f"\nNote: {ended(note)}", "yellow")
    if any(verdict.passes for each in explanations for verdict in each.verdicts):
        say(f"\n{SCORE}", "dim")


def _show_cause(explanation: Explanation) -> None:
    """That nodes pass is the headline only if nothing else keeps the pod waiting."""
    pod = f"Pod {explanation.pod}" + (f" (on {explanation.node})" if explanation.node else "")
    count, cause = tally(explanation.verdicts), explanation.cause
    if not cause:
        say(f"{pod}: {count}\n", "bold green")
        return
    advice = f"Waits for {cause.waits_for}. To unblock it: {cause.remedy}.\n"
    if explanation.pinned_claims and not cause.names_nodes:
        say(f"{pod} waits for {cause.waits_for}.\n", "bold red")
        for pinned in explanation.pinned_claims:
            say(f"The {pinned['message']}. To free it:\n  {pinned['fix']}\n", "red")
    elif any(verdict.passes for verdict in explanation.verdicts):
        say(f"{pod} waits: {ended(cause.reason)}", "bold red")
        say(f"{advice}\nApart from that, {count}.\n")
    else:
        reason = in_words([cause])
        say(f"{pod}: {count}\n", "bold red")
        say(ended(reason[0].upper() + reason[1:]), "bold")
        say(advice)
    for other in explanation.alternatives:
        say(f"Or, for {ended(in_words([other]))} To unblock it: {other.remedy}.\n")
