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
from extender.pods.cluster.nodes import CAPACITY_ANNOTATION
from extender.pods.volumes.volume import READY

BAR_WIDTH = 30
NO_SIZE, ANY_SIZE = "no size", "any"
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
        notes.append(f"The totals leave out free space that is not Ready: {', '.join(lost)}.")
    if not all(each.has_size for each in pools):
        notes.append(
            "A pool with no size takes any volume, and can fill its disk. Give it one with "
            f"`kubectl annotate node NODE {CAPACITY_ANNOTATION}=CLASS=SIZE`."
        )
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
        state = text(each.state, "" if each.state == READY else "red")
        pool = each.pool + f" (shared by {each.shared_by} nodes)" * (each.shared_by > 1)
        if each.written_percent is not None:
            pool += f" ({each.written_percent:g}% written)"
        owners = some_of([f"{p.to} ({format_bytes(p.size)})" for p in each.promises], 2)
        used, promised, free, largest = _sizes(each)
        if not each.has_size:
            free, largest = NO_SIZE, ANY_SIZE if each.state == READY else largest
        bar = _bar(each) if each.has_size else ""
        rows.append([each.node, pool, state, bar, used, promised, free, largest, owners])
    output.print_long_table(headings, rows)


def _cells(total: Total) -> list[Text | str]:
    size, (used, promised, free, largest) = format_bytes(total.total), _sizes(total)
    if total.nodes_without_size == total.nodes:
        size, free, largest = NO_SIZE, NO_SIZE, ANY_SIZE
    elif count := total.nodes_without_size:
        size, largest = f"at least {size}", ANY_SIZE
        free += f", and {NO_SIZE} on {count} node{'s' * (count != 1)}"
    return [text(total.pool), str(total.nodes), size, used, promised, free, largest]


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
