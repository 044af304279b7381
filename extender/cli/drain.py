"""`extender drain`."""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial

from extender.advice.causes import in_words
from extender.advice.drain import NOTE, Drain, DrainResult
from extender.advice.inspection import Inspection
from extender.advice.simulation import Simulation
from extender.cli import output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.kube.indexes import name_of
from extender.kube.quantity import format_bytes

_STYLES = {"moves": "green", "stays": "", "needs-migration": "yellow", "nowhere": "red"}


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    simulation = Simulation(inspection)
    await simulation.fill()
    node = arguments.node.removeprefix("node/").removeprefix("nodes/")
    results = await Drain(simulation, node).run()
    fields = {"node": node, "pods": results, "notes": [*simulation.notes, NOTE]}
    return output.answer(arguments.output, fields, partial(_show, node, results))


def _show(node: str, results: list[DrainResult]) -> None:
    counts = Counter(each.outcome for each in results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    say(f"If {node} were drained: {summary or 'it has no pods'}. Nothing was changed.", "bold")
    if not results:
        return
    table = output.table("Pod", "Outcome", "Node", "Details")
    for each in results:
        details = [in_words(each.causes), *each.notes]
        if each.nodes_with_room:
            volumes = ", ".join(
                f"{name_of(v.claim)} ({format_bytes(v.size)})" for v in each.volumes
            )
            details.insert(0, f"migrate {volumes}; room on {some_of(each.nodes_with_room)}")
        outcome = text(each.outcome, _STYLES[each.outcome])
        table.add_row(
            text(each.pod), outcome, text(each.node or ""), text("\n".join(filter(None, details)))
        )
    say("")
    output.console().print(table)
