"""Keeps the CPU and memory of a move's target for the pod that is going there."""

from typing import Any

from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, PluginResult
from extender.engine.rules import Rule
from extender.pods.cluster.pod import Pod
from extender.pods.framework.kept_room import KeptRoom, leave_room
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
_WHOSE = "a pod that is moving there"
_RESERVED = MOVE.refusal(f"node(s) refused: their CPU or memory is reserved for {_WHOSE}")
_CONTESTED = MOVE.refusal(f"node(s) cannot take the pod yet: their room may be needed by {_WHOSE}")


class MoveTargets(PodPlugin):
    rules = (MOVE,)

    def __init__(self, storage: Storage, moves: Moves) -> None:
        self._storage = storage
        self._moves = moves

    def assess(self, pod: Pod, offered: Mask) -> PluginResult | None:
        if not (recorded := self._moves.recorded):
            return None
        context, own = self._storage.context, {use.key for use in pod.claims}
        kept, targets = [], []
        for step in {s.identity: s for each in recorded.values() for s in each.moves}.values():
            if own.isdisjoint(each.claim for each in step.volumes):
                if any(step.requests.values()) and not self._has_arrived(step):
                    kept.append(KeptRoom(step.target, step.requests))
            elif step.started and step.action in ("rebuild", "fail-over"):
                why = f"node(s) refused: the pod is being moved to {step.target}"
                targets.append(NodeFilter(context.index.only([step.target]), MOVE.refusal(why)))
        everywhere = context.index.known()
        result = leave_room(context, pod, everywhere, kept, _RESERVED, _CONTESTED) or PluginResult()
        result.filters[:0] = targets
        kind = self._storage.persistent_volumes.resource.kind
        result.depends_on.update((kind, name) for name in recorded)
        return result if result.filters else None

    def _has_arrived(self, step: Step) -> bool:
        return any(self._storage.users.runs_on(each.claim, step.target) for each in step.volumes)
