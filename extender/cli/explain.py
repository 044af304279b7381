"""`extender explain`."""

import argparse

from extender.cli import output
from extender.cli.errors import CommandError
from extender.cli.inspection import UNSEEN_HOLDS, Inspection
from extender.cli.output import say
from extender.cli.pod_files import pods_in
from extender.cli.verdict_table import show_advice, show_verdicts, tally
from extender.engine.spelling import suggestion
from extender.kube.indexes import name_of
from extender.pods.explanation import Explanation, explain
from extender.pods.pod import Pod

NOTES = [
    UNSEEN_HOLDS,
    "kube-scheduler's own filters, such as CPU, taints and affinity, also apply.",
]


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
    names = (name_of(pod.key) for pod in pods if pod.namespace == namespace)
    hint = suggestion(name, names, most=None)
    raise CommandError(f"there is no pod {name} in namespace {namespace}{hint}")


def _show(explanation: Explanation) -> None:
    where = f" (on {explanation.node})" if explanation.node else ""
    headline = f"Pod {explanation.pod}{where}: {tally(explanation.verdicts)}"
    say(headline + "\n", "bold green" if explanation.can_run else "bold red")
    show_verdicts(explanation.verdicts)
    for pinned in explanation.pinned_claims:
        say(f"\nThe {pinned['message']}. To free it:\n  {pinned['fix']}", "red")
    show_advice(explanation.verdicts)
