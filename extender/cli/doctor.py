"""`extender doctor`."""

import argparse
from collections.abc import Callable
from functools import partial

from extender.advice.doctor.checks import Check, run_checks
from extender.advice.inspection import Inspection
from extender.cli import output
from extender.cli.output import say, text

_STYLES = {"ok": "green", "warning": "yellow", "unchecked": "cyan", "failure": "bold red"}


async def run(arguments: argparse.Namespace, inspection: Inspection) -> Callable[[], None]:
    return partial(_answer, arguments, await run_checks(inspection, arguments.scheduler_config))


def _answer(arguments: argparse.Namespace, checks: list[Check]) -> None:
    healthy = all(check.result != "failure" for check in checks)
    if arguments.output == "json":
        output.print_json({"healthy": healthy, "checks": checks})
    else:
        _show(checks)
    if not healthy:
        raise SystemExit(1)


def _show(checks: list[Check]) -> None:
    table = output.table("Check", "Result", "Findings")
    for check in checks:
        table.add_row(
            check.name, text(check.result, _STYLES[check.result]), str(len(check.findings) or "")
        )
    output.console().print(table)
    for check in checks:
        for finding in check.findings:
            say(f"\n{finding.level} ({check.name}): {finding.message}", _STYLES[finding.level])
            say(f"  {finding.fix}")
