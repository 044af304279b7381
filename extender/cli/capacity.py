"""`extender capacity`."""

import argparse

from rich.text import Text

from extender.advice.capacity import Usage, usages
from extender.advice.inspection import UNSEEN_HOLDS, Inspection
from extender.cli import output
from extender.cli.output import say, text
from extender.kube.quantity import format_bytes

BAR_WIDTH = 30


async def run(arguments: argparse.Namespace, inspection: Inspection) -> None:
    await inspection.fill()
    pools = usages(inspection.service.volumes.storage)
    if arguments.output == "json":
        output.print_json({"pools": pools, "notes": [UNSEEN_HOLDS]})
        return
    if not pools:
        say("No node reports a storage pool.")
        return
    table = output.table(
        "Node", "Pool", "State", "█ used ▒ promised ░ free", "Used", "Promised", "Free"
    )
    for each in pools:
        sizes = (
            format_bytes(size) if size else "0" for size in (each.used, each.promised, each.free)
        )
        state = text(each.state, "" if each.state == "Ready" else "red")
        table.add_row(text(each.node), text(each.pool), state, _bar(each), *sizes)
    output.console().print(table)
    say(f"\n{UNSEEN_HOLDS}", "dim")


def _bar(usage: Usage) -> Text:
    def cells(size: int) -> int:
        return min(-(-size * BAR_WIDTH // max(usage.total, 1)), BAR_WIDTH)

    used, taken = cells(usage.used), cells(usage.used + usage.promised)
    return Text.assemble(
        ("█" * used, "blue"), ("▒" * (taken - used), "yellow"), ("░" * (BAR_WIDTH - taken), "green")
    )
