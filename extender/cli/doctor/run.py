"""Runs every check, and reports."""

import argparse
from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from extender.cli import output
from extender.cli.doctor import setup, workloads
from extender.cli.doctor.findings import Finding
from extender.cli.inspection import Inspection
from extender.cli.output import say, text
from extender.kube.client import ApiError

_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}
_AS_ADMINISTRATOR = "extender doctor --context ADMINISTRATOR"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    result: str
    findings: list[Finding]


async def run(arguments: argparse.Namespace, inspection: Inspection) -> None:
    checks = [
        await _check("permissions", setup.permissions(inspection)),
        await _check(
            "scheduler configuration",
            setup.scheduler_configuration(inspection, arguments.scheduler_config),
        ),
    ]
    try:
        await inspection.fill()
    except ApiError as error:
        finding = Finding(f"the other checks cannot run: {error}", _AS_ADMINISTRATOR)
        checks.append(Check("reading the cluster", "failure", [finding]))
    else:
        checks += [
            await _check("CRDs", setup.crds(inspection)),
            await _check("old schedulers", setup.old_schedulers(inspection)),
            await _check("storage classes", workloads.storage_classes(inspection)),
            await _check("providers", workloads.providers(inspection)),
            await _check("pods on the default scheduler", workloads.stray_pods(inspection)),
            await _check("migrations", workloads.migrations(inspection)),
            await _check("pinned claims", workloads.pinned_claims(inspection)),
            await _check("stalled claims", workloads.stalled_claims(inspection)),
            await _check("unreadable objects", workloads.unreadable_objects(inspection)),
        ]
    healthy = all(check.result != "failure" for check in checks)
    if arguments.output == "json":
        output.print_json({"healthy": healthy, "checks": checks})
    else:
        _show(checks)
    if not healthy:
        raise SystemExit(1)


async def _check(name: str, findings: AsyncIterator[Finding]) -> Check:
    found = []
    try:
        async for finding in findings:
            found.append(finding)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        found.append(Finding(f"not checked: {error}", _AS_ADMINISTRATOR, "warning"))
    return Check(name, min((finding.level for finding in found), default="ok"), found)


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
