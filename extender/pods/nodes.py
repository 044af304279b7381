"""What we read of a Node."""

from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.fields import Fields


@dataclass(frozen=True, slots=True)
class Node:
    labels: Mapping[str, str]


def read_node(node: Fields) -> Node:
    return Node(node.child("metadata").text_map("labels"))
