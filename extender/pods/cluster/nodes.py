"""What we read of a Node."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from extender.kube.fields import Fields
from extender.pods.cluster.interning import shared_amounts
from extender.pods.cluster.resources import Amounts, read_amounts

CAPACITY_ANNOTATION = "scheduling.extender/capacity"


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
    soft_taints: tuple[Taint, ...] = ()
    """Those with the effect PreferNoSchedule."""
    allocatable: Amounts = field(default_factory=dict)
    class_sizes: str = ""
    """The annotation CAPACITY_ANNOTATION, as written."""
    ready: bool = True
    """False if its Ready condition is False or Unknown."""


Judge = Callable[[str, Node], int]
"""Gives a number to a node, by its name and its record."""


def read_node(node: Fields) -> Node:
    spec, status = node.child("spec"), node.child("status")
    taints = [
        Taint(taint.text("key"), taint.text("value"), taint.text("effect"))
        for taint in spec.children("taints")
    ]
    allocatable: Amounts = {}
    with contextlib.suppress(ValueError):  # Our own rules need only its labels and taints.
        allocatable = +read_amounts(status.child("allocatable") or status.child("capacity"))
    return Node(
        node.child("metadata").text_map("labels"),
        tuple(each for each in taints if each.effect in ("NoSchedule", "NoExecute")),
        spec.flag("unschedulable"),
        tuple(each for each in taints if each.effect == "PreferNoSchedule"),
        shared_amounts(allocatable),
        node.child("metadata").child("annotations").text(CAPACITY_ANNOTATION),
        ready=all(
            each.text("status") == "True"
            for each in status.children("conditions")
            if each.text("type") == "Ready"
        ),
    )
