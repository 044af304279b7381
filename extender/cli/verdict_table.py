"""Shows where a workload can go, and why not elsewhere."""

import itertools
from collections.abc import Sequence

from extender.cli import output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.engine.verdicts import NodeResult, Verdict

MOST_ROWS = 5


def tally(verdicts: Sequence[Verdict], places: str = "nodes") -> str:
    total = sum(len(verdict.nodes) for verdict in verdicts)
    passing = sum(len(verdict.nodes) for verdict in verdicts if verdict.passes)
    return f"{passing} of {total} {places} pass"


def show_verdicts(
    verdicts: Sequence[Verdict], places: str = "Nodes", most_rows: int | None = MOST_ROWS
) -> None:
    """With no limit on rows, every node has its own."""
    table = output.table("Verdict", places, "Score", "Figures")
    for verdict in verdicts:
        label = text("passes", "green") if verdict.passes else text(verdict.reason, "red")
        for row, (nodes, score, figures) in enumerate(_rows(verdict, most_rows)):
            table.add_row("" if row else label, text(some_of(nodes)), score, text(figures))
    output.console().print(table)


def show_advice(verdicts: Sequence[Verdict]) -> None:
    if not any(verdict.passes for verdict in verdicts):
        for waits_for, remedy in {(each.waits_for, each.remedy): None for each in verdicts}:
            if remedy:
                say(f"\nWaits for {waits_for}. To unblock it: {remedy}.")


def _rows(verdict: Verdict, most: int | None) -> list[tuple[list[str], str, str]]:
    """Nodes with the same score and figures share a row, and the last row takes the rest."""

    def likeness(node: NodeResult) -> tuple[int, str, str]:
        return -(node.score or 0), node.figures, "" if most else node.name

    rows = [
        ([node.name for node in nodes], str(-score) if verdict.passes else "", figures)
        for (score, figures, _), nodes in itertools.groupby(
            sorted(verdict.nodes, key=likeness), likeness
        )
    ]
    if most and len(rows) > most:
        rest = [name for names, _, _ in rows[most - 1 :] for name in names]
        rows[most - 1 :] = [(rest, "", "various; -o json has each")]
    return rows
