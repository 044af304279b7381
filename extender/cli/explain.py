"""`extender explain`."""

import argparse
import itertools

from extender.cli import output
from extender.cli.errors import CommandError
from extender.cli.inspection import UNSEEN_HOLDS, Inspection
from extender.cli.output import say, text
from extender.cli.pod_files import pods_in
from extender.engine.spelling import suggestion
from extender.kube.indexes import name_of
from extender.pods.explanation import Explanation, NodeResult, Verdict, explain
from extender.pods.pod import Pod

NOTES = [
    UNSEEN_HOLDS,
    "kube-scheduler's own filters, such as CPU, taints and affinity, also apply.",
]
MOST_ROWS = 5


async def run(arguments: argparse.Namespace, inspection: Inspection) -> None:
    await inspection.fill()
    service = inspection.service
    if arguments.filename:
        pods = pods_in(arguments.filename, inspection.namespace, service)
    else:
        pods = [_existing(inspection, arguments.pod.removeprefix("pod/").removeprefix("pods/"))]
    explanations = [await explain(service, pod) for pod in pods]
    if arguments.output == "json":
        output.print_json({"pods": explanations, "notes": NOTES})
        return
    for pod, explanation in zip(pods, explanations, strict=True):
        _show(explanation)
        names = service.context.options.scheduler_names
        if pod.scheduler not in names:
            scheduler, ours = pod.scheduler or "default-scheduler", " or ".join(sorted(names))
            say(f"It asks for {scheduler}. These rules apply only under {ours}.", "yellow")
        say("")
    say("\n".join(NOTES), "dim")


def _existing(inspection: Inspection, name: str) -> Pod:
    pods, namespace = inspection.service.context.pods, inspection.namespace
    if pod := pods.get(f"{namespace}/{name}"):
        return pod
    hint = suggestion(name, (name_of(pod.key) for pod in pods if pod.namespace == namespace))
    raise CommandError(f"there is no pod {name} in namespace {namespace}{hint}")


def _show(explanation: Explanation) -> None:
    total = sum(len(verdict.nodes) for verdict in explanation.verdicts)
    passing = sum(len(verdict.nodes) for verdict in explanation.verdicts if verdict.passes)
    where = f" (on {explanation.node})" if explanation.node else ""
    headline = f"Pod {explanation.pod}{where}: {passing} of {total} nodes pass"
    say(headline + "\n", "bold green" if explanation.can_run else "bold red")
    table = output.table("Verdict", "Nodes", "Score", "Figures")
    for verdict in explanation.verdicts:
        label = text("passes", "green") if verdict.passes else text(verdict.reason, "red")
        for row, (nodes, score, figures) in enumerate(_folded(verdict)):
            table.add_row("" if row else label, text(output.some_of(nodes)), score, text(figures))
    output.console().print(table)
    for pinned in explanation.pinned_claims:
        say(f"\nThe {pinned['message']}. To free it:\n  {pinned['fix']}", "red")
    if not passing:
        advice = {
            (each.waits_for, each.remedy): None for each in explanation.verdicts if each.remedy
        }
        for waits_for, remedy in advice:
            say(f"\nWaits for {waits_for}. To unblock it: {remedy}.")


def _folded(verdict: Verdict) -> list[tuple[list[str], str, str]]:
    """Nodes with the same score and figures share a row, and the last row takes the rest."""

    def likeness(node: NodeResult) -> tuple[int, str]:
        return -(node.score or 0), node.figures

    rows = [
        ([node.name for node in nodes], str(-score) if verdict.passes else "", figures)
        for (score, figures), nodes in itertools.groupby(
            sorted(verdict.nodes, key=likeness), likeness
        )
    ]
    if len(rows) > MOST_ROWS:
        rest = [name for names, _, _ in rows[MOST_ROWS - 1 :] for name in names]
        rows[MOST_ROWS - 1 :] = [(rest, "", "various; -o json has each")]
    return rows
