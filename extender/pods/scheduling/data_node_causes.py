"""Why a pod cannot run on the nodes that have its data.

Every other node is refused for lacking the data, which is true but gives nobody anything to mend.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from extender.engine.decision import Decision
from extender.engine.messages import some_of
from extender.engine.nodes import Mask, some
from extender.engine.plugins import NodeFilter
from extender.pods.cluster import node_filters
from extender.pods.cluster.pod import Pod
from extender.pods.framework.context import Context
from extender.pods.volumes.plugin import VolumePlugin
from extender.pods.volumes.ties import Tie, common_nodes, outage_of, ties_of

NODE_GONE = "node-gone"
NODE_NOT_READY = "node-not-ready"
NODE_LABEL = "node-label"
VOLUMES_APART = "volumes-apart"
MOST_NODES_NAMED = 3

_MAKE_ROOM = "move other pods off that node, or request less"
ADVICE = {
    NODE_GONE: (
        "a node that no longer exists",
        "bring the node back under its name, or see `extender recover NODE`",
    ),
    NODE_NOT_READY: (
        "the node with its data to be Ready",
        "repair the node, or see `extender recover NODE`",
    ),
    NODE_LABEL: (
        "the node with its data to have its label again",
        "start the storage driver on that node, or restore the label",
    ),
    VOLUMES_APART: ("its volumes to be on one node", "move or replace one of them"),
    "cordon": ("the node with its data to be uncordoned", "kubectl uncordon NODE"),
    "node-affinity": (
        "the node with its data to match its selector",
        "label that node, or loosen the pod's selector",
    ),
    "ports": ("a free host port beside its data", "move the pod that has it, or change the port"),
    "cpu": ("free CPU on the node with its data", _MAKE_ROOM),
    "memory": ("free memory on the node with its data", _MAKE_ROOM),
    "resources": ("that resource on the node with its data", _MAKE_ROOM),
    "pod-affinity": (
        "the right neighbours beside its data",
        "move the other pod, or loosen the rule",
    ),
    "capacity": (
        "free space on the node with its data",
        "delete volumes or snapshots on that node, or add disks to it",
    ),
}
"""By cause: what the pod waits for, and the remedy. A rule's own may be to add a node, in vain."""


@dataclass(frozen=True, slots=True)
class DataNodeCause:
    rule: str
    """Of the node that came nearest to passing."""
    message: str
    nodes: int
    missing: str = ""


class _Obstacle(NamedTuple):
    progress: int
    """Higher for a node that passed more filters."""
    node: str
    rule: str
    clause: str
    """Follows `which`."""
    missing: str = ""


def plainly(reason: str) -> str:
    """A refusal's reason, without the words that follow kube-scheduler's count of nodes."""
    return (
        reason.removeprefix("node(s) refused")
        .lstrip(": ")
        .removeprefix("by ")
        .removeprefix("node(s) ")
    )


def why_not_beside_data(
    pod: Pod, volumes: VolumePlugin, decide: Callable[[Mask], Decision]
) -> DataNodeCause | None:
    """None if the pod is not tied to any nodes, can run, or waits for a scheduling gate.

    `decide` judges the pod on at least the given nodes, by kube-scheduler's filters and ours.
    """
    context = volumes.storage.context
    if pod.spec.gates or not (ties := ties_of(pod, volumes)):
        return None
    names = common_nodes(ties)
    decision = decide(context.index.only(filter(context.nodes.get, names)))
    if some(decision.passed):
        return None
    if not names:
        places = (f"the {t.what} of claim {t.claim.name} is on {some_of(t.nodes)}" for t in ties)
        return DataNodeCause(VOLUMES_APART, f"no node has all its data: {'; '.join(places)}", 0)
    tie, failures = min(ties, key=lambda each: len(each.nodes)), list(decision.failures())
    found = filter(None, (_obstacle(name, tie, failures, context) for name in names))
    if not (obstacles := sorted(found, key=lambda each: -each.progress)):
        return None
    named = [f"{each.node}, which {each.clause}" for each in obstacles[:MOST_NODES_NAMED]]
    if more := len(obstacles) - len(named):
        named.append(f"{more} more")
    message = f"its {tie.what} is on {', and on '.join(named)}"
    return DataNodeCause(obstacles[0].rule, message, len(obstacles), obstacles[0].missing)


def _obstacle(
    name: str, tie: Tie, failures: Sequence[tuple[NodeFilter, Mask]], context: Context
) -> _Obstacle | None:
    match outage_of(name, context):
        case "gone":
            return _Obstacle(-3, name, NODE_GONE, "is gone")
        case "NotReady":
            return _Obstacle(-2, name, NODE_NOT_READY, "is NotReady")
    if tie.unmatched:
        clause = f"no longer matches the volume's node affinity, {tie.unmatched[0]}"
        return _Obstacle(-1, name, NODE_LABEL, clause)
    at = context.index.find(name)
    for progress, (failed, refused) in enumerate(failures):
        if not refused[at]:
            continue
        rule, reason = failed.refusal.rule, plainly(failed.refusal.reason)
        if rule == node_filters.CORDON.name:
            return _Obstacle(progress, name, rule, "is cordoned")
        if not failed.lack:
            return _Obstacle(progress, name, rule, f"is ruled out: {reason}")
        amount = failed.lack.in_words(int(failed.lack.amounts()[at]))
        # An amount of CPU or memory names its resource, and one of storage does not.
        clause = f"is short of {amount}" + ("" if " " in amount else f" ({reason})")
        return _Obstacle(progress, name, rule, clause, f"{amount} on {name}")
    return None
