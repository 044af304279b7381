"""Runs every check."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from http import HTTPStatus

from extender.advice.doctor import (
    claims,
    configuration,
    moves,
    permissions,
    priorities,
    rivals,
    running,
    stranded,
    workloads,
)
from extender.advice.inspection import Inspection
from extender.kube.client import ApiError
from extender.pods.framework.findings import AS_ADMINISTRATOR, Finding, unchecked


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    result: str
    findings: list[Finding]


async def run_checks(inspection: Inspection, scheduler_config: str | None) -> list[Check]:
    """`scheduler_config` is a file to check instead of the installed one."""
    checks = [
        await _check("installation", running.installations(inspection, bool(scheduler_config))),
        await _check("permissions", permissions.check(inspection)),
        await _check("scheduler configuration", configuration.check(inspection, scheduler_config)),
    ]
    sources = {
        "waiting pods": [running.waiting_pods(inspection)],
        "stranded pods": [stranded.on_dead_nodes(inspection), stranded.unscheduled(inspection)],
        "priorities": [priorities.unprotected_workloads(inspection)],
        "unfinished moves": [moves.unfinished(inspection)],
        "CRDs": [workloads.crds(inspection)],
        "old schedulers": [rivals.old_schedulers(inspection)],
        "storage classes": [
            workloads.storage_classes(inspection),
            claims.static_classes(inspection),
        ],
        "expansions": [claims.expansions(inspection)],
        "providers": [workloads.providers(inspection), workloads.underlay_paths(inspection)],
    }
    for driver in inspection.service.volumes.drivers:
        for name, findings in driver.checks().items():
            sources.setdefault(name, []).append(findings)
    sources |= {
        "pinned claims": [workloads.pinned_claims(inspection), claims.away_from_source(inspection)],
        "stalled claims": [workloads.stalled_claims(inspection)],
        "unreadable objects": [workloads.unreadable_objects(inspection)],
    }
    try:
        await inspection.fill()
    except ApiError as error:
        finding = Finding(f"the other checks cannot run: {error}", AS_ADMINISTRATOR)
        rest = [Check(name, "unchecked", []) for name in sources]
        return [*checks, Check("reading the cluster", "failure", [finding]), *rest]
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
            found.append(unchecked(str(error)))
    return Check(name, min((finding.level for finding in found), default="ok"), found)
