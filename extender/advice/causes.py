"""Why a pod has no node, in a few lines."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from extender.advice.simulation import Simulation
from extender.engine.nodes import Mask
from extender.engine.plugins import FilterKind, NodeFilter
from extender.pods.cluster.node_filters import CORDON
from extender.pods.cluster.nodes import CORDON_TAINT
from extender.pods.cluster.pod import Pod
from extender.pods.scheduling.data_node_causes import ADVICE, plainly, why_not_beside_data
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
    names_nodes: bool = False
    """The reason is a whole sentence, with the nodes' names and what they lack."""


def causes_of(judgement: Judgement, simulation: Simulation, pod: Pod | None = None) -> list[Cause]:
    """The cause that is most worth mending comes first.

    Given the pod, that is what is wrong on the nodes that have its data. Otherwise it is the cause
    of the nodes that passed the most filters.
    """
    on_data_nodes = data_node_cause(pod, judgement, simulation) if pod else None
    return [*filter(None, [on_data_nodes]), *_by_filter(judgement, simulation)]


def data_node_cause(pod: Pod, judgement: Judgement, simulation: Simulation) -> Cause | None:
    """None unless the pod is tied to some nodes by its volumes, and can run on none of them."""
    volumes = simulation.service.volumes
    if not (found := why_not_beside_data(pod, volumes, lambda _: judgement.decision)):
        return None
    waits_for, remedy = ADVICE.get(found.rule) or simulation.advice[found.rule]
    return Cause(found.rule, found.message, found.nodes, found.missing, waits_for, remedy, True)


def sole_obstacles(judgement: Judgement, simulation: Simulation) -> Iterator[Cause]:
    """The causes whose remedy is enough: some node that is up fails by no other rule."""
    decision, context = judgement.decision, simulation.context
    up = context.index.only([name for name, node in context.nodes.items() if node.ready])
    lasting = (FilterKind.FINAL, FilterKind.UNANSWERED)
    filters = [one for each in decision.results for one in each.filters if one.kind in lasting]
    for failed, refused in reversed(list(decision.failures())):
        helped = refused & up
        for other in filters:
            if not _mended_together(failed, other):
                helped &= other.passes
        if helped.any():
            yield _cause(failed, helped, simulation)


def _mended_together(failed: NodeFilter, other: NodeFilter) -> bool:
    if failed.refusal.rule == CORDON.name and CORDON_TAINT.key in other.refusal.reason:
        return True  # Kubernetes taints a node for as long as it is cordoned.
    return failed.refusal.rule == other.refusal.rule


def _by_filter(judgement: Judgement, simulation: Simulation) -> list[Cause]:
    causes = [_cause(*failure, simulation) for failure in judgement.decision.failures()]
    no_nodes = Cause("no-nodes", "the cluster has no nodes", 0, "", "a node", "add one")
    return causes[::-1] or [no_nodes]


def _cause(node_filter: NodeFilter, refused: Mask, simulation: Simulation) -> Cause:
    missing, (positions,) = "", refused.nonzero()
    if node_filter.lack:
        amounts = node_filter.lack.amounts()
        at = positions[np.argmin(amounts[positions])]
        nearest = simulation.context.index.names[at]
        missing = f"{node_filter.lack.in_words(int(amounts[at]))} on {nearest}"
    rule, reason = node_filter.refusal.rule, plainly(node_filter.refusal.reason)
    return Cause(rule, reason, len(positions), missing, *simulation.advice[rule])


def in_words(causes: list[Cause]) -> str:
    def line(cause: Cause) -> str:
        if cause.names_nodes:
            return cause.reason
        short = f"; short by {cause.missing}" if cause.missing else ""
        return f"{cause.nodes} node{'s' * (cause.nodes != 1)}: {cause.reason}{short}"

    return "\n".join(map(line, causes))
