"""The filters that look at the node itself."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import orjson

from extender.advice.filters.census import Census
from extender.advice.filters.specs import PodSpec
from extender.engine.nodes import Mask, Values
from extender.engine.plugins import Condition, Lack
from extender.kube.quantity import format_bytes
from extender.pods.nodes import CORDON_TAINT, Node, Taint
from extender.pods.rules import Rule
from extender.pods.wishes import judge_required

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


def affinity_text(spec: PodSpec) -> str:
    return orjson.dumps(
        {"nodeAffinity": spec.wishes.child("affinity").child("nodeAffinity").data}
    ).decode()


def selected(spec: PodSpec, census: Census) -> Mask:
    text, labels = affinity_text(spec), spec.wishes.text_map("nodeSelector")
    required, _ = judge_required(text)

    def judge(name: str, node: Node) -> int:
        return labels.items() <= node.labels.items() and required(name, node)

    return census.where(("selected", text, *labels.items()), judge)


def _untolerated(spec: PodSpec, census: Census) -> Iterator[tuple[Taint, Mask]]:
    for taint in census.taints:
        if not spec.tolerates(taint):
            yield taint, census.where(taint, partial(_has, taint))


def _has(taint: Taint, _name: str, node: Node) -> bool:
    return taint in node.taints


def tolerated(spec: PodSpec, census: Census) -> Mask:
    tainted = [nodes for _, nodes in _untolerated(spec, census)]
    free: Mask = ~np.logical_or.reduce([census.index.nowhere(), *tainted])
    return free


def admission(spec: PodSpec, census: Census) -> Iterator[Condition]:
    """Whether the node is one for the pod at all."""
    if spec.gates:
        why = f"the pod has the scheduling gate {spec.gates[0]}"
        yield Condition(census.index.nowhere(), GATE.refusal(why))
    if not spec.tolerates(CORDON_TAINT):
        cordoned = census.where("cordoned", lambda _, node: node.cordoned)
        yield Condition(~cordoned, CORDON.refusal("the node is cordoned"))
    for taint, nodes in _untolerated(spec, census):
        named = f"{taint.key}{'=' * bool(taint.value)}{taint.value}:{taint.effect}"
        yield Condition(~nodes, TAINT.refusal(f"the pod does not tolerate the taint {named}"))
    why = "the node does not match the pod's nodeSelector or node affinity"
    yield Condition(selected(spec, census), SELECTOR.refusal(why))


def room(spec: PodSpec, census: Census) -> Iterator[Condition]:
    for port in spec.ports:
        free = census.index.known()
        for other, users in census.ports.items():
            if port.clashes_with(other):
                free[list(+users)] = False
        yield Condition(free, PORTS.refusal(f"host port {port.number} is in use"))
    for name, amount in sorted(spec.requests.items()):
        left = census.allocatable[name].values - census.requested[name].values
        rule = {"cpu": CPU, "memory": MEMORY}.get(name, RESOURCES)
        why = (
            "the node has all the pods that it takes"
            if name == "pods"
            else f"not enough free {name}"
        )
        yield Condition(
            left >= amount,
            rule.refusal(why),
            figures=partial(_figures, name, amount, left),
            lack=Lack(partial(np.subtract, amount, left), partial(_in_words, name)),
        )


def _in_words(resource: str, amount: int) -> str:
    if resource == "cpu":
        return f"{amount}m CPU" if amount % 1000 else f"{amount // 1000} CPU"
    in_bytes = resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")
    return f"{format_bytes(amount) if in_bytes else amount} {resource}"


def _figures(resource: str, amount: int, left: Values, at: int) -> str:
    if left[at] >= amount:
        return ""
    return f"needs {_in_words(resource, amount)}, {_in_words(resource, max(int(left[at]), 0))} free"
