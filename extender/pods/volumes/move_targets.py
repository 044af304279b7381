"""Keeps the CPU and memory of a move's target for the pod that is going there."""

from collections import Counter, defaultdict
from typing import Any

from extender.engine.nodes import Mask, some
from extender.engine.plugins import FilterKind, NodeFilter, PluginResult
from extender.engine.rules import Rule
from extender.pods.cluster.assumed import Basis
from extender.pods.cluster.model import POD_LEFT
from extender.pods.cluster.pod import Pod
from extender.pods.framework.plugin import PodPlugin
from extender.pods.volumes.move_records import Step
from extender.pods.volumes.reservations.moves import Moves
from extender.pods.volumes.storage import Storage

MOVE: Rule[Any] = Rule(
    "move",
    requires="The pod leaves the CPU and memory that a move has reserved on the node. A pod that "
    "is being rebuilt or failed over goes to its move's target",
    waits_for="a drain, recovery or rebalance to finish",
    remedy="run that command again with --execute, or with --cancel",
)


class MoveTargets(PodPlugin):
    rules = (MOVE,)

    def __init__(self, storage: Storage, moves: Moves) -> None:
        self._storage = storage
        self._moves = moves

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        if not (recorded := self._moves.recorded):
            return None
        index, result = self._storage.index, PluginResult()
        own = {use.key for use in pod.claims}
        kept: dict[str, Counter[str]] = defaultdict(Counter)
        for step in {s.identity: s for each in recorded.values() for s in each.moves}.values():
            if own.isdisjoint(each.claim for each in step.volumes):
                if any(step.requests.values()) and not self._has_arrived(step):
                    kept[step.target].update(step.requests)
            elif step.started and step.action in ("rebuild", "fail-over"):
                why = f"node(s) refused: the pod is being moved to {step.target}"
                result.filters.append(NodeFilter(index.only([step.target]), MOVE.refusal(why)))
        why = "node(s) refused: their CPU or memory is reserved for a pod that is moving there"
        context = self._storage.context
        if some(full := context.model.short_beside(pod, kept, {})):
            result.filters.append(NodeFilter(~full, MOVE.refusal(why)))
        in_flight = context.assumed.requests_on(kept, (None, *Basis), pod)
        if some(contested := context.model.short_beside(pod, kept, in_flight) & ~full):
            result.filters.append(NodeFilter(~contested, MOVE.refusal(why), FilterKind.PROVISIONAL))
            result.retry_on_timer = True  # The pods in flight can go elsewhere.
        kind = self._storage.persistent_volumes.resource.kind
        result.depends_on.update([POD_LEFT, *((kind, name) for name in recorded)])
        return result if result.filters else None

    def _has_arrived(self, step: Step) -> bool:
        return any(self._storage.users.runs_on(each.claim, step.target) for each in step.volumes)
