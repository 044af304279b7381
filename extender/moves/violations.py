"""What `extender violations` reports of each pod."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from extender.moves.cures import Action, Cures
from extender.pods.cluster.pod import Pod
from extender.pods.policies.compliance import Finding, Report
from extender.pods.policies.conditions import timestamp

MOST_NODES = 100
"""That are named for one pod."""


@dataclass(frozen=True, slots=True)
class Violation:
    offer: str | None
    """None for a rule of the pod's annotations."""
    rule: str
    limit: str
    peer: str | None
    peer_node: str | None
    peers: int
    """With how many it is violated."""
    message: str
    violation_policy: str | None
    since: str | None
    """Recorded only for an offer that says Mediate or Evict."""


@dataclass(frozen=True, slots=True)
class ViolatingPod:
    pod: str
    node: str
    violations: list[Violation]
    curable: bool
    """Some other node would take its replacement, with its volumes and all its rules."""
    nodes: list[str]
    causes: Sequence[Any]
    """Why there is no such node."""
    action: Action
    """What --execute would do next."""
    why_not: str


@dataclass(frozen=True, slots=True)
class Unknown:
    pod: str
    reasons: list[str]


async def violating_pods(cures: Cures) -> list[ViolatingPod]:
    found = []
    for pod in sorted(cures.violating(), key=lambda pod: pod.key):
        destination = await cures.destination(pod)
        cure = await cures.cure_for(pod, destination)
        findings = cures.report.violations_of(pod)
        found.append(
            ViolatingPod(
                pod=pod.key,
                node=pod.node,
                violations=[await _violation(cures, pod, each) for each in findings],
                curable=bool(destination.nodes),
                nodes=destination.nodes[:MOST_NODES],
                causes=destination.causes,
                action=cure.action,
                why_not=cure.why_not,
            )
        )
    return found


async def _violation(cures: Cures, pod: Pod, finding: Finding) -> Violation:
    constraint, peer = finding.constraint, next(iter(finding.peers), None)
    since = (await cures.history(pod, constraint)).since
    return Violation(
        offer=constraint.origin.removeprefix("offer ") if constraint.is_offer else None,
        rule=finding.rule.name,
        limit=finding.rule.limit,
        peer=peer.key if peer else None,
        peer_node=peer.node if peer else None,
        peers=finding.peer_count,
        message=str(finding),
        violation_policy=constraint.enforcement.violation_policy if constraint.is_offer else None,
        since=timestamp(since) if since else None,
    )


def unknown_pods(report: Report) -> list[Unknown]:
    reasons = {key: [problem] for key, problem in report.problems.items()}
    for key, findings in report.findings.items():
        if unknown := [str(each) for each in findings if not each.violated]:
            reasons[key] = unknown
    return [Unknown(*each) for each in sorted(reasons.items())]
