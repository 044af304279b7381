"""`extender explain`."""

import argparse

from extender.advice.explain import Explanation, existing_pod, explain
from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.advice.pod_files import pods_in
from extender.cli import output
from extender.cli.output import say
from extender.cli.verdict_table import show_advice, show_verdicts, tally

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
        pods = [
            existing_pod(
                service,
                inspection.namespace,
                arguments.pod.removeprefix("pod/").removeprefix("pods/"),
            )
        ]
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


def _show(explanation: Explanation) -> None:
    where = f" (on {explanation.node})" if explanation.node else ""
    headline = f"Pod {explanation.pod}{where}: {tally(explanation.verdicts)}"
    say(headline + "\n", "bold green" if explanation.can_run else "bold red")
    show_verdicts(explanation.verdicts)
    for pinned in explanation.pinned_claims:
        say(f"\nThe {pinned['message']}. To free it:\n  {pinned['fix']}", "red")
    show_advice(explanation.verdicts)
