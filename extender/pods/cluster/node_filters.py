"""kube-scheduler's filters that look at one node: its labels, taints, ports and resources."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from extender.engine.nodes import Values
from extender.engine.plugins import Lack, NodeFilter
from extender.engine.rules import Rule
from extender.kube.quantity import format_bytes
from extender.pods.cluster.pod_counts import Cycle

GATE: Rule[Any] = Rule(
    "gate", "The pod has no schedulingGates", "its gates to be removed", "see whatever set them"
)
CORDON: Rule[Any] = Rule(
    "cordon", "The node is not cordoned", "a node to be uncordoned", "kubectl uncordon NODE"
)
TAINT: Rule[Any] = Rule(
    "taint",
    "The pod tolerates the node's taints",
    "a node whose taints it tolerates",
    "add a toleration, or remove the taint",
)
SELECTOR: Rule[Any] = Rule(
    "node-affinity",
    "The node meets the pod's nodeName, nodeSelector and required node affinity",
    "a node with the labels that it asks for",
    "label a node, or loosen the pod's selector",
)
PORTS: Rule[Any] = Rule(
    "ports", "The pod's host ports are free", "a free host port", "add a node, or change the port"
)
CPU: Rule[Any] = Rule(
    "cpu", "The node has the CPU that the pod requests", "free CPU", "request less, or add a node"
)
MEMORY: Rule[Any] = Rule(
    "memory",
    "The node has the memory that it requests",
    "free memory",
    "request less, or add a node",
)
RESOURCES: Rule[Any] = Rule(
    "resources",
    "The node has a pod slot, and the other resources that it requests",
    "a node with that resource free",
    "request less, or add a node that has it",
)


def admission(cycle: Cycle, *, name_taints: bool) -> Iterator[NodeFilter]:
    """The filters that no other pod affects. Naming the taints visits each tainted node."""
    spec, nodes, index = cycle.pod.spec, cycle.nodes, cycle.nodes.index
    if spec.gates:
        why = f"the pod has the scheduling gate {spec.gates[0]}"
        yield NodeFilter(index.nowhere(), GATE.refusal(why))
    if not spec.tolerates_cordon:
        cordoned = nodes.cordoned.values | index.only(cycle.cordoned)
        yield NodeFilter(~cordoned, CORDON.refusal("the node is cordoned"))
    if name_taints:
        for taint, names in nodes.by_untolerated_taint(spec, cycle.work).items():
            named = f"{taint.key}{'=' * bool(taint.value)}{taint.value}:{taint.effect}"
            why = f"the pod does not tolerate the taint {named}"
            yield NodeFilter(~index.only(names), TAINT.refusal(why))
    else:
        why = "the pod does not tolerate the node's taints"
        yield NodeFilter(nodes.tolerated(spec, cycle.work), TAINT.refusal(why))
    why = "the node does not match the pod's nodeSelector or node affinity"
    yield NodeFilter(nodes.selected(spec, cycle.work), SELECTOR.refusal(why))


def room(cycle: Cycle) -> Iterator[NodeFilter]:
    spec, bound, nominated = cycle.pod.spec, cycle.bound, cycle.nominated
    for port in spec.host_ports:
        users = bound.using(port) + nominated.using(port)
        yield NodeFilter(users == 0, PORTS.refusal(f"host port {port.number} is in use"))
    for name, amount in sorted(spec.requests.items()):
        left = cycle.nodes.allocatable(name) - bound.requested(name)
        if nominated.layers:
            left -= nominated.requested(name)
        rule = {"cpu": CPU, "memory": MEMORY}.get(name, RESOURCES)
        why = (
            "the node has all the pods that it takes"
            if name == "pods"
            else f"not enough free {name}"
        )
        yield NodeFilter(
            left >= amount,
            rule.refusal(why),
            figures=partial(_figures, name, amount, left),
            lack=Lack(partial(np.subtract, amount, left), partial(_in_words, name)),
        )


def format_cpu(millis: int) -> str:
    """As people write it: 500m, 2 or 436.05."""
    if 0 < millis < 1000:
        return f"{millis}m"
    return f"{millis // 1000}.{millis % 1000:03}".rstrip("0").removesuffix(".")


def _in_words(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{format_cpu(amount)} CPU"
    in_bytes = resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")
    return f"{format_bytes(amount) if in_bytes else amount} {resource}"


def _figures(resource: str, amount: int, left: Values, at: int) -> str:
    if left[at] >= amount:
        return ""
    return f"needs {_in_words(resource, amount)}, {_in_words(resource, max(int(left[at]), 0))} free"
