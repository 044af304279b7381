"""The comparison on which the random agreement test rests notices a wrong cause."""

import pytest

from extender.sandbox import objects
from tests.support.refusals import differences

MESSAGE = (
    "0/5 nodes are available: 1 node(s) were unschedulable, 2 Insufficient cpu, 1 Insufficient "
    "memory, 2 node(s) refused: claim d: no room, nor any to come. no new claims to deallocate, "
    "preemption: 0/5 nodes are available: 5 Preemption is not helpful for scheduling."
)
NO_ROOM = "claim d: no room, nor any to come"


def waiting(*first, reason=NO_ROOM, **counts):
    causes = [
        {"rule": rule, "nodes": nodes, "reason": reason, "namesNodes": False}
        for rule, nodes in counts.items()
    ]
    return {"causes": [*first, *causes]}


@pytest.mark.parametrize(
    ("said", "agrees"),
    [
        (waiting(capacity=2, cpu=2, cordon=1), True),
        (waiting(capacity=2, cpu=1, cordon=2), False),
        (waiting(capacity=2, memory=2, cordon=1), False),
        (waiting(spread=2, cpu=2, cordon=1), False),
        (waiting(capacity=2, cpu=2, cordon=1, reason="other words"), False),
    ],
)
def test_each_count_of_nodes_must_be_kube_scheduler_s(said, agrees):
    assert (not list(differences(said, MESSAGE, None))) == agrees


@pytest.mark.parametrize(
    ("rule", "node", "agrees"),
    [("cpu", objects.node("a"), True), ("cordon", objects.node("a"), False), ("cpu", None, False)],
)
def test_a_tied_pod_s_cause_must_be_that_of_its_node(rule, node, agrees):
    first = {"rule": rule, "reason": "its volume is on a, which is", "namesNodes": True}
    said = waiting(first, capacity=2, cpu=2, cordon=1)
    assert (not list(differences(said, MESSAGE, {"a": node}))) == agrees
