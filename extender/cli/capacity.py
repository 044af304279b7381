"""`extender capacity`."""

import argparse
from collections.abc import Callable
from functools import partial

from rich.text import Text

from extender.advice.capacity import Total, Usage, totals, usages
from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.cli import output
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.kube.quantity import format_bytes

BAR_WIDTH = 30
_SIZES = ("Used", "Promised", "Free", "Largest new")


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    await inspection.fill()
    pools, notes = usages(inspection.service.volumes.storage), [UNSEEN_HOLDS]
    if headroom := inspection.service.context.options.headroom:
        notes.append(
            f"Free space includes the headroom of {headroom}, which new volumes cannot use."
        )
    by_class = totals(pools)
    fields = {"pools": pools, "totals": by_class, "notes": notes}
    return output.answer(arguments.output, fields, partial(_show, pools, by_class))


def _show(pools: list[Usage], by_class: list[Total]) -> None:
    if not pools:
        say("No node reports a storage pool.")
        return
    table = output.table(
        "Node", "Pool", "State", "█ used ▒ promised ░ free", *_SIZES, "Promised to"
    )
    for each in pools:
        state = text(each.state, "" if each.state == "Ready" else "red")
        pool = each.pool + f" (shared by {each.shared_by} nodes)" * (each.shared_by > 1)
        if each.written_percent is not None:
            pool += f" ({each.written_percent:g}% written)"
        owners = some_of([f"{p.to} ({format_bytes(p.size)})" for p in each.promises], 2)
        table.add_row(text(each.node), text(pool), state, _bar(each), *_sizes(each), text(owners))
    summary = output.table("Pool", "Nodes", "Total", *_SIZES)
    for total in by_class:
        summary.add_row(
            text(total.pool), str(total.nodes), format_bytes(total.total), *_sizes(total)
        )
    output.console().print(table, "", summary)


def _sizes(row: Usage | Total) -> list[str]:
    sizes = (row.used, row.promised, row.free, row.largest_volume)
    return [format_bytes(size) if size else "0" for size in sizes]


def _bar(usage: Usage) -> Text:
    def cells(size: int) -> int:
        return min(-(-size * BAR_WIDTH // max(usage.total, 1)), BAR_WIDTH)

    used, taken = cells(usage.used), cells(usage.used + usage.promised)
    return Text.assemble(
        ("█" * used, "blue"), ("▒" * (taken - used), "yellow"), ("░" * (BAR_WIDTH - taken), "green")
    )
