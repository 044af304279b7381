"""What we read of a Node."""

from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields


@dataclass(frozen=True, slots=True)
class Taint:
    key: str
    value: str
    effect: str


CORDON_TAINT = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")


def tolerates(toleration: Fields, taint: Taint) -> bool:
    if toleration.text("effect") not in ("", taint.effect):
        return False
    if toleration.text("key") not in ("", taint.key):
        return False
    return toleration.text("operator") == "Exists" or toleration.text("value") == taint.value


@dataclass(frozen=True, slots=True)
class Node:
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    """Only those that keep pods off."""
    cordoned: bool = False


def read_node(node: Fields) -> Node:
    taints = tuple(
        Taint(taint.text("key"), taint.text("value"), taint.text("effect"))
        for taint in node.child("spec").children("taints")
        if taint.text("effect") in ("NoSchedule", "NoExecute")
    )
    return Node(
        node.child("metadata").text_map("labels"), taints, node.child("spec").flag("unschedulable")
    )
