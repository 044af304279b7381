"""What the model reads of a pod."""

import pytest

from extender.engine.rules import Blocked
from extender.pods.cluster import pod_spec
from tests.support.model import by_node, feasible, raw_pod, record, required, term

INFEASIBLE = [{"type": "PodResizePending", "reason": "Infeasible"}]
DEFERRED = [{"type": "PodResizePending", "reason": "Deferred"}]


def container(name, cpu, kind="requests", **fields):
    return {"name": name, "resources": {kind: {"cpu": cpu}}, **fields}


def sidecar(name, cpu):
    return container(name, cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container("a", "1"), container("b", "500m")]}, 1500),
        ({"containers": [container("a", "2", "limits")]}, 2000),
        ({"cpu": "1", "initContainers": [container("i", "3")]}, 3000),
        ({"cpu": "1", "initContainers": [container("i", "2"), sidecar("s", "2")]}, 3000),
        ({"cpu": "1", "initContainers": [sidecar("s", "2"), container("i", "2")]}, 4000),
        ({"cpu": "1", "overhead": {"cpu": "250m"}}, 1250),
        ({"cpu": "1", "resources": {"requests": {"cpu": "3"}}}, 3000),
    ],
)
def test_requests_are_summed_as_kube_scheduler_does(spec, cpu):
    assert record(**spec).spec.requests == {"cpu": cpu, "pods": 1}


@pytest.mark.parametrize(
    ("wanted", "allocated", "actual", "conditions", "counted"),
    [
        ("3", "1", "1", DEFERRED, 3000),
        ("1", "1", "2", [], 2000),
        ("1", "3", "2", [], 3000),
        ("3", "1", "1", INFEASIBLE, 1000),
    ],
)
def test_a_pod_that_is_being_resized_counts_with_its_larger_size(
    world, wanted, allocated, actual, conditions, counted
):
    world.add(raw_pod("p", cpu=wanted, nodeName="a"))
    status = container("main", actual, allocatedResources={"cpu": allocated})
    world.patch("Pod", "p", status={"containerStatuses": [status], "conditions": conditions})
    assert by_node(world, world.context.model.free("cpu"))["a"] == 4000 - counted


def test_the_pods_of_a_template_share_one_spec_unless_their_labels_change_its_terms():
    affinity = required("podAntiAffinity", term("db", matchLabelKeys=["revision"]))

    def member(name, revision):
        labels = {"revision": revision, "pod-name": name}
        return record(name, affinity=affinity, metadata={"labels": labels}).spec

    first, second, newer = member("p0", "1"), member("p1", "1"), member("p2", "2")
    assert first is second
    selectors = [str(each.affinity_terms[0].term.selector) for each in (first, newer)]
    assert selectors == ["app=db,revision=1", "app=db,revision=2"]


def test_a_spec_is_forgotten_with_its_last_pod(world):
    before = set(pod_spec._in_use)
    world.add(raw_pod("p", cpu="1234m", nodeName="a"))
    (key,) = set(pod_spec._in_use) - before
    world.delete("Pod", "p")
    assert key not in pod_spec._in_use


@pytest.mark.parametrize(
    ("spec", "problem", "counted"),
    [
        ({"cpu": "much"}, "'much' is not a quantity", 0),
        ({"containers": ["main"]}, "spec.containers[0] must be an object", 0),
        ({"cpu": "1", "nodeSelector": {"tier": 1}}, "tier must be a string", 1000),
        ({"cpu": "1", "nodeSelector": {"k": "v" * 70_000}}, "over 65,536 bytes", 1000),
        (
            {"cpu": "1", "affinity": required("podAffinity", *[term("db")] * 257)},
            "over 256 pod affinity terms",
            1000,
        ),
    ],
)
def test_a_pod_that_the_model_cannot_read_is_still_watched_and_passed(
    world, spec, problem, counted
):
    world.add(raw_pod("old", nodeName="a", **spec))
    assert world.context.pods.get("default/old").node == "a"
    model = world.context.model
    assert by_node(world, model.free("cpu"))["a"] == 4000 - counted
    assert by_node(world, model.free("pods"))["a"] == 1099
    assert world.passing(pod=record(**spec)) == ["a", "b", "c"]
    with pytest.raises(Blocked) as blocked:
        feasible(world, record(**spec))
    assert problem in blocked.value.refusal.reason
