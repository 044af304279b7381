"""Why a pod has no node, in a few lines."""

from dataclasses import dataclass

import numpy as np

from extender.advice.simulation import Simulation
from extender.pods.simulation.placement import Judgement


@dataclass(frozen=True, slots=True)
class Cause:
    rule: str
    reason: str
    nodes: int
    missing: str
    """How much the nearest of them lacks, where that can be counted."""
    waits_for: str
    remedy: str


def plainly(reason: str) -> str:
    """Without what kube-scheduler's count of nodes would go in front of."""
    return (
        reason.removeprefix("node(s) refused")
        .lstrip(": ")
        .removeprefix("by ")
        .removeprefix("node(s) ")
    )


def causes_of(judgement: Judgement, simulation: Simulation) -> list[Cause]:
    """First that of the nodes which came furthest, since mending it is likeliest to be enough."""
    causes = []
    for node_filter, refused in judgement.decision.failures():
        missing, (positions,) = "", refused.nonzero()
        if node_filter.lack:
            amounts = node_filter.lack.amounts()
            at = positions[np.argmin(amounts[positions])]
            nearest = simulation.context.index.names[at]
            missing = f"{node_filter.lack.in_words(int(amounts[at]))} on {nearest}"
        rule, reason = node_filter.refusal.rule, plainly(node_filter.refusal.reason)
        causes.append(Cause(rule, reason, len(positions), missing, *simulation.advice[rule]))
    no_nodes = Cause("no-nodes", "the cluster has no nodes", 0, "", "a node", "add one")
    return causes[::-1] or [no_nodes]


def in_words(causes: list[Cause]) -> str:
    def line(cause: Cause) -> str:
        short = f"; short by {cause.missing}" if cause.missing else ""
        return f"{cause.nodes} node{'s' * (cause.nodes != 1)}: {cause.reason}{short}"

    return "\n".join(map(line, causes))
