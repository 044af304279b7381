"""`extender capacity`."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from rich.text import Text

from extender.advice.capacity import (
    LabelTotals,
    Total,
    Usage,
    label_key,
    totals,
    totals_by_label,
    usages,
)
from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.advice.reading import read_for_capacity
from extender.cli import output, survive
from extender.cli.output import say, text
from extender.engine.messages import some_of
from extender.kube.quantity import format_bytes

BAR_WIDTH = 30
_SIZES = ("Used", "Promised", "Free", "Largest new")


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    if arguments.survive:
        return await survive.run(arguments, inspection)
    await read_for_capacity(inspection)
    pools, notes = usages(inspection.service.volumes.storage), [UNSEEN_HOLDS]
    if headroom := inspection.service.context.options.headroom:
        notes.append(
            f"Free space includes the headroom of {headroom}, which new volumes cannot use."
        )
    by_class = totals(pools)
    if lost := [f"{format_bytes(t.unavailable)} of {t.pool}" for t in by_class if t.unavailable]:
        notes.append(f"Left out of the free totals, as it is not Ready: {', '.join(lost)}.")
    fields: dict[str, Any] = {"pools": pools, "totals": by_class, "notes": notes}
    show_details = partial(_show_pools, pools)
    if arguments.by is not None:
        nodes = inspection.service.context.nodes
        key = label_key(arguments.by, nodes)
        groups = totals_by_label(pools, key, nodes)
        fields |= {"by": key, "groups": groups}
        show_details = partial(_show_groups, key, groups)
    return output.answer(arguments.output, fields, partial(_show, show_details, by_class))


def _show(show_details: Callable[[], None], by_class: list[Total]) -> None:
    if not by_class:
        say("No node reports a storage pool.")
        return
    show_details()
    summary = output.table("Pool", "Nodes", "Total", *_SIZES)
    for total in by_class:
        summary.add_row(*_cells(total))
    output.console().print("", summary)


def _show_groups(key: str, groups: list[LabelTotals]) -> None:
    table = output.table(key, "Pool", "Nodes", "Total", *_SIZES)
    for group in groups:
        for total in group.totals:
            table.add_row(text("<none>" if group.value is None else group.value), *_cells(total))
    output.console().print(table)


def _show_pools(pools: list[Usage]) -> None:
    headings = ("Node", "Pool", "State", "█ used ▒ promised ░ free", *_SIZES, "Promised to")
    rows: list[list[Text | str]] = []
    for each in pools:
        state = text(each.state, "" if each.state == "Ready" else "red")
        pool = each.pool + f" (shared by {each.shared_by} nodes)" * (each.shared_by > 1)
        if each.written_percent is not None:
            pool += f" ({each.written_percent:g}% written)"
        owners = some_of([f"{p.to} ({format_bytes(p.size)})" for p in each.promises], 2)
        rows.append([each.node, pool, state, _bar(each), *_sizes(each), owners])
    output.print_long_table(headings, rows)


def _cells(total: Total) -> list[Text | str]:
    return [text(total.pool), str(total.nodes), format_bytes(total.total), *_sizes(total)]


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
