"""Which nodes are worth a nomination, and which of them comes first."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import orjson

from extender.engine.decision import Decision
from extender.engine.nodes import Column, Mask, best_of, some
from extender.engine.plugins import Assessment
from extender.engine.signals import Topic
from extender.kube.fields import Fields
from extender.pods.cluster.node_affinity import judge_required
from extender.pods.context import Context
from extender.pods.deferred import WorkLimit
from extender.pods.nodes import CORDON_TAINT, Judge, Node, tolerates
from extender.pods.plugin import Blocked
from extender.pods.pod import Pod

SOME_NODE_EASED = ("eased", "")


def eased(node: str) -> Topic:
    """kube-scheduler may now think better of the node."""
    return ("eased", node)


class Targets:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._index = context.index
        self._ticks = itertools.count(1)
        self._eased_at = Column(context.index, np.int64)
        self._rejected_at = Column(context.index, np.int64)
        self._chosen_at = Column(context.index, np.int64)
        context.nodes.subscribe(lambda name, _old, _new: self.ease(name))
        context.pods.subscribe(self._on_pod)

    def now(self) -> int:
        """A count that orders what happens to nodes, where a clock could tie."""
        return next(self._ticks)

    def eased_since(self, moment: int) -> Mask:
        return self._eased_at.values > moment

    def ease(self, node: str) -> None:
        at = self._index.find(node)
        self._eased_at.values[at], self._rejected_at.values[at] = self.now(), 0
        self._context.signals.emit(eased(node))
        self._context.signals.emit(SOME_NODE_EASED)

    def rejected(self, node: str) -> None:
        self._rejected_at.values[self._index.find(node)] = self.now()

    def admitting(self, pod: Pod, reads: Assessment) -> Mask:
        """Without those that kube-scheduler is sure to reject for their labels or taints."""
        texts, labels = pod.affinity, pod.spec.node_selector
        make = partial(self._judge, texts.affinity, texts.tolerations, labels)
        work = WorkLimit(self._context.deferred, reads, pod.namespace)
        length = len(texts.affinity) + len(texts.tolerations)
        try:
            question = ("admits", texts, *labels.items())
            return self._context.node_verdicts.of(question, make, work, length) > 0
        except (Blocked, ValueError):  # Then kube-scheduler tells us, node by node.
            return self._index.known()

    def best(self, pod: Pod, decision: Decision, *, wary: bool) -> str:
        """`wary` puts last the nodes that kube-scheduler has lately rejected, for any pod."""
        among = decision.passed if some(decision.passed) else decision.viable
        if np.count_nonzero(among) == 1:
            return self._index.names[int(among.argmax())]
        merits = [-self._rejected_at.values] if wary else []
        if pod.has_soft_constraints:
            work = WorkLimit(self._context.deferred, Assessment(), pod.namespace)
            with suppress(Blocked, ValueError):
                merits.append(self._context.model.nodes.preferred(pod.spec, work))
        at = best_of(among, [*merits, decision.viable_scores(), -self._chosen_at.values])
        self._chosen_at.values[at] = self.now()
        return self._index.names[at]

    def _judge(
        self, affinity: str, tolerations: str, labels: Mapping[str, str]
    ) -> tuple[Judge, int]:
        by_affinity, terms = judge_required(affinity)
        listed = [Fields(each) for each in orjson.loads(tolerations or "[]")]

        def judge(name: str, node: Node) -> int:
            taints = (*node.taints, *[CORDON_TAINT] * node.cordoned)
            return (
                self._context.nodes.get(name) is not None
                and labels.items() <= node.labels.items()
                and all(any(tolerates(each, taint) for each in listed) for taint in taints)
                and by_affinity(name, node)
            )

        return judge, terms + len(listed) + len(labels)

    def _on_pod(self, _key: str, old: Pod | None, new: Pod | None) -> None:
        if old and old.node:
            gone = not new or new.uid != old.uid
            if gone or (new and old.live and not new.live and not new.deleting):
                self.ease(old.node)
