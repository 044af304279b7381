"""Looks beyond kube-scheduler's sample, so that a pod is placed as if it had seen every node."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from extender.engine.decision import Decision
from extender.engine.nodes import Mask, some
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked, Rule
from extender.engine.signals import Topic
from extender.pods.cluster.assumed import node_settled
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.scheduling.best_nodes import BestNodes
from extender.pods.scheduling.decider import Decider
from extender.pods.scheduling.nominator import Nominator, nomination_changed
from extender.pods.scheduling.pending import PendingPod
from extender.pods.scheduling.siblings import unsettled_siblings

MOST_IMPROVEMENTS = 3
"""How often a pod that could run on a sample's node is sent back for a better one."""

SAMPLE: Rule[Any] = Rule(
    "sample",
    requires="kube-scheduler has offered a node that passes, and is about as good as any",
    waits_for="kube-scheduler to try the node that we nominate",
    remedy="nothing, unless it lasts: then run doctor",
)
MISSED = SAMPLE.refusal(
    "node(s) cannot take the pod yet: it fits best on a node outside kube-scheduler's sample"
)


BEHIND_SIBLINGS = SAMPLE.refusal(
    "node(s) cannot take the pod yet: a pod that it would rather avoid is being placed"
)


class SiblingsUnsettled(Exception):
    """The offer cannot be judged until one of these topics is signalled."""

    def __init__(self, topics: Iterable[Topic]) -> None:
        self.topics = list(topics)


class Search:
    def __init__(
        self, context: Context, decider: Decider, best_nodes: BestNodes, nominator: Nominator
    ) -> None:
        self._context = context
        self._index = context.index
        self._decider = decider
        self._best_nodes = best_nodes
        self._nominator = nominator

    def decide(self, record: PendingPod, pod: Pod, offered: Mask) -> Decision:
        """On the offered nodes, and on all the others that kube-scheduler would accept."""
        reads, model_reads = PluginResult(), PluginResult()
        reads.depends_on.add(nomination_changed(pod.uid))
        try:
            feasible = self._best_nodes.feasible(pod, model_reads)
        except Blocked as blocked:
            decision = self._decider.decide(pod, offered)
            return self._decider.parked(decision, blocked.refusal, model_reads.depends_on)
        if rejected := record.nomination.rejected:
            feasible = feasible & ~self._index.only(rejected)
        decision = self._decider.decide(pod, feasible | offered)
        # A pod that fits nowhere by our own rules need not hear of every pod that leaves.
        if not some(decision.passed) and some(self._elsewhere(decision)):
            reads.depends_on |= model_reads.depends_on
        decision.results.append(reads)
        return decision

    def better_node(self, record: PendingPod, pod: Pod, decision: Decision, offered: Mask) -> str:
        """The best node, unless the offer has one about as good.

        Raises Blocked or SiblingsUnsettled.
        """
        if not some(decision.passed & ~offered):
            return ""
        nomination, would_do = record.nomination, some(decision.passed & offered)
        settles = nomination.improvements >= MOST_IMPROVEMENTS or decision.one_node_only
        if would_do and (settles or not self._nominator.may_nominate(record)):
            return ""
        ranking = self._best_nodes.rank(pod, decision, PluginResult())
        if some(ranking.good & offered):
            with suppress(Blocked):
                good, passed = ranking.good, decision.passed
                if siblings := unsettled_siblings(self._context, pod, good, passed, offered):
                    raise SiblingsUnsettled(node_settled(each.pod.uid) for each in siblings)
            return ""
        node = nomination.node if ranking.good[self._index.find(nomination.node)] else ranking.best
        nomination.improvements += would_do and node != nomination.node
        return node

    def node_to_nominate(self, record: PendingPod, decision: Decision) -> str:
        """For a pod that is about to be woken. Empty if its next sample is likely to do."""
        if not self._nominator.may_nominate(record):
            return ""
        try:
            ranking = self._best_nodes.rank(record.pod, decision, PluginResult())
        except Blocked:
            return ""
        intended = record.nomination.node
        if ranking.good[self._index.find(intended)]:
            return intended
        plenty = np.count_nonzero(ranking.good) > self._context.nodes.count // 2
        return "" if plenty and not intended else ranking.best

    def node_to_evict_on(self, record: PendingPod, decision: Decision) -> str:
        """kube-scheduler preempts only on nodes that it has looked at, such as a nominated one."""
        pod, nomination = record.pod, record.nomination
        if not pod.preempts or nomination.no_victims or not self._nominator.may_nominate(record):
            return ""
        if not some(among := self._elsewhere(decision) & ~self._index.only(nomination.rejected)):
            return ""
        if not (node := self._best_nodes.worth_evicting_on(pod, among)):
            nomination.no_victims = True
            self._nominator.begin_round(record)
        return node

    def _elsewhere(self, decision: Decision) -> Mask:
        """The nodes that the decision leaves out, and that none of our rules would refuse."""
        others = self._index.known() & ~decision.offered
        return Decision(others, decision.results).possible
