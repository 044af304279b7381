"""Runs every check."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from extender.advice.doctor import setup, workloads
from extender.advice.inspection import Inspection
from extender.kube.client import ApiError
from extender.pods.findings import Finding

_AS_ADMINISTRATOR = "extender doctor --context ADMINISTRATOR"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    result: str
    findings: list[Finding]


async def run_checks(inspection: Inspection, scheduler_config: str | None) -> list[Check]:
    """`scheduler_config` is a file to check instead of the installed one."""
    checks = [
        await _check("permissions", setup.permissions(inspection)),
        await _check(
            "scheduler configuration", setup.scheduler_configuration(inspection, scheduler_config)
        ),
    ]
    try:
        await inspection.fill()
    except ApiError as error:
        finding = Finding(f"the other checks cannot run: {error}", _AS_ADMINISTRATOR)
        return [*checks, Check("reading the cluster", "failure", [finding])]
    sources = {
        "CRDs": [setup.crds(inspection)],
        "old schedulers": [setup.old_schedulers(inspection)],
        "storage classes": [workloads.storage_classes(inspection)],
        "providers": [workloads.providers(inspection)],
    }
    for driver in inspection.service.volumes.planner.drivers:
        for name, findings in driver.checks().items():
            sources.setdefault(name, []).append(findings)
    sources |= {
        "pinned claims": [workloads.pinned_claims(inspection)],
        "stalled claims": [workloads.stalled_claims(inspection)],
        "unreadable objects": [workloads.unreadable_objects(inspection)],
    }
    return checks + [await _check(name, *each) for name, each in sources.items()]


async def _check(name: str, *sources: AsyncIterator[Finding]) -> Check:
    found = []
    for findings in sources:
        try:
            async for finding in findings:
                found.append(finding)
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            found.append(Finding(f"not checked: {error}", _AS_ADMINISTRATOR, "warning"))
    return Check(name, min((finding.level for finding in found), default="ok"), found)
