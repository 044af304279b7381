"""The live model and its snapshots. tests/e2e/test_agreement.py has the filters in breadth."""

import asyncio
from random import Random

import pytest

from extender.engine.rules import Blocked
from extender.kube.fields import Fields
from extender.pods.cluster import matches
from extender.pods.cluster.pod import read_pod
from extender.sandbox import objects
from extender.sandbox.objects import merged
from tests.support import random_clusters as draw
from tests.support.model import (
    ZONE,
    by_node,
    feasible,
    owned_by,
    preferred,
    raw_pod,
    record,
    required,
    scores,
    spread,
    term,
    work_in,
)
from tests.support.world import World

APART = required("podAntiAffinity", term("db", ZONE))
ON_PORT_80 = [{"name": "main", "ports": [{"hostPort": 80}]}]


def nominated(name, node, **spec):
    return raw_pod(name, status={"nominatedNodeName": node}, **spec)


def test_free_counts_terminating_pods_but_neither_finished_nor_nominated_ones(world):
    leaving = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    world.add(
        raw_pod("terminating", cpu="1", nodeName="a", metadata=leaving),
        raw_pod("finished", cpu="1", nodeName="b", status={"phase": "Succeeded"}),
        nominated("nominated", "c", cpu="1"),
    )
    assert by_node(world, world.context.model.free("cpu")) == {"a": 3000, "b": 4000, "c": 4000}


def test_pods_count_on_a_node_that_comes_after_them_and_add_no_position_before(world):
    size = len(world.context.index)
    world.add(raw_pod("early", cpu="3", nodeName="d"))
    assert len(world.context.index) == size
    world.add(objects.node("d", "4"))
    assert feasible(world, record(cpu="2")) == "abc"


@pytest.mark.parametrize(("priority", "nodes"), [(4, "bc"), (5, "bc"), (6, "abc")])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"cpu": "3"}, {"cpu": "2"}),
        ({"containers": ON_PORT_80}, {"containers": ON_PORT_80}),
        ({"affinity": APART}, {}),
        ({}, {"affinity": APART}),
        ({}, {"topologySpreadConstraints": spread("db")}),
    ],
    ids=["cpu", "port", "its anti-affinity", "our anti-affinity", "spread"],
)
def test_a_nominated_pod_closes_only_its_own_node_and_only_to_no_higher_priority(
    world, theirs, ours, priority, nodes
):
    world.add(nominated("first", "a", priority=5, **theirs))
    assert feasible(world, record(priority=priority, **ours)) == nodes


def test_a_nominated_pod_meets_no_affinity_and_is_not_in_its_own_way(world):
    world.add(nominated("first", "a", cpu="3", affinity=APART))
    assert feasible(world, world.context.pods.get("default/first")) == "abc"
    assert feasible(world, record(app="web", affinity=required("podAffinity", term("db")))) == ""


@pytest.mark.parametrize(
    ("spec", "change"),
    [
        ({"cpu": "2"}, lambda world: world.delete("Pod", "old")),
        ({"cpu": "2"}, lambda world: world.patch("Pod", "old", status={"phase": "Failed"})),
        ({"cpu": "2"}, lambda world: world.add(raw_pod("old", cpu="1", nodeName="a"))),
        ({"cpu": "2"}, lambda world: world.add(objects.node("a", "8"))),
        ({"cpu": "4"}, lambda world: world.patch("Pod", "next", status={"nominatedNodeName": ""})),
        ({"affinity": APART}, lambda world: world.add(raw_pod("old", "web", nodeName="a"))),
        ({"nodeSelector": {"k": "v"}}, lambda w: w.add(objects.node("d", labels={"k": "v"}))),
        (
            {"affinity": required("podAffinity", term("web"))},
            lambda world: world.add(raw_pod("web", "web", nodeName="c")),
        ),
        (
            {"topologySpreadConstraints": spread("db")},
            lambda world: world.add(raw_pod("other", nodeName="c")),
        ),
    ],
)
def test_a_change_that_opens_a_node_emits_a_topic_that_the_pod_depends_on(world, spec, change):
    world.add(raw_pod("old", cpu="3", nodeName="a"), nominated("next", "b", app="x"))
    pod, work, emitted = record(**spec), work_in(world), set()
    world.context.model.feasible(pod, work)
    before = feasible(world, pod)
    world.context.signals.subscribe(emitted.add)
    change(world)
    assert set(feasible(world, pod)) > set(before)
    assert emitted & work.result.depends_on


def test_a_snapshot_moves_pods_without_the_live_model_hearing_of_it(world):
    world.add(raw_pod("old", nodeName="a", cpu="3"))
    live, emitted, pod = world.context.model, [], record(affinity=APART)
    snapshot = live.snapshot()
    world.context.signals.subscribe(emitted.append)
    assert feasible(world, pod, snapshot) == "c"
    snapshot.unassign(world.context.pods.get("default/old"))
    snapshot.assign(record("planned", cpu="1"), "c")
    snapshot.snapshot().assign(record("further"), "b")
    assert (feasible(world, pod, snapshot), feasible(world, pod), emitted) == ("ab", "c", [])
    assert by_node(world, snapshot.free("cpu")) == {"a": 4000, "b": 4000, "c": 3000}
    assert by_node(world, live.free("cpu")) == {"a": 1000, "b": 4000, "c": 4000}
    assert [[p.key for p in m.pods_on("a")] for m in (live, snapshot)] == [["default/old"], []]


def test_an_assigned_pod_counts_once_whatever_becomes_of_it_in_the_cluster(world):
    world.add(nominated("p", "a", cpu="3"))
    snapshot = world.context.model.snapshot()
    snapshot.assign(world.context.pods.get("default/p"), "b")
    assert feasible(world, record(cpu="2"), snapshot) == "ac"
    for change in (
        lambda: world.patch("Pod", "p", spec={"nodeName": "b"}),
        lambda: world.delete("Pod", "p"),
    ):
        change()
        assert by_node(world, snapshot.free("cpu")) == {"a": 4000, "b": 1000, "c": 4000}


def random_pod(random, name):
    traits = draw.OF_THE_NODE + draw.OF_THE_NEIGHBOURS + draw.PREFERENCES
    pod = draw.pod(random, name, *random.sample(traits, random.randint(0, 2)))
    return merged(pod, {"metadata": owned_by("ReplicaSet", pod["metadata"]["labels"]["app"])})


@pytest.mark.parametrize("seed", range(5))
def test_after_any_events_the_model_and_a_snapshot_answer_as_a_new_model_would(seed):
    random, world, names = Random(seed), World(), "abcde"
    asked = [read_pod(Fields(random_pod(random, f"asked-{at}"))) for at in range(12)]
    snapshot, moved = world.context.model.snapshot(), {}

    def answers(world, model=None):
        nodes = sorted(name for name, _ in world.context.nodes.items())
        return [(feasible(world, p, model), scores(world, p, nodes, model)) for p in asked]

    for step in range(150):
        node, name = random.choice(names), f"p{random.randrange(8)}"
        pod = random_pod(random, name)
        bound = merged(pod, {"spec": {"nodeName": node}})
        match random.randrange(12):
            case 0 | 1:
                world.add(draw.node(random, node))
            case 2 if world.context.nodes.get(node):
                world.delete("Node", node)
            case 3 if world.context.pods.get(f"default/{name}"):
                world.delete("Pod", name)
            case 4:
                world.add(merged(pod, {"status": {"nominatedNodeName": node}}))
            case 5 if name < "p4":
                snapshot.assign(read_pod(Fields(pod)), node)
                moved[name] = bound
            case 6 if name < "p4":
                snapshot.unassign(read_pod(Fields(pod)))
                moved[name] = pod
            case _:
                world.add(bound)
        if step % 15 == 14:
            fresh = World()
            fresh.add(*world.client.objects.values())
            assert answers(world) == answers(fresh)
            fresh.add(*moved.values())
            assert answers(world, snapshot) == answers(fresh)


def test_nothing_is_kept_of_deleted_pods_and_nodes(world):
    random, model = Random(0), world.context.model
    for number in range(40):
        node, pod = f"n{number}", random_pod(random, f"p{number}")
        where = {"spec": {"nodeName": node}}
        if not number % 4:
            where = {"status": {"nominatedNodeName": node}}
        world.add(draw.node(random, node), merged(pod, where))
        feasible(world, read_pod(Fields(random_pod(random, "asked"))))
    world.clock.now += 2 * matches.IDLE_LIMIT
    for kind, store in (("Node", world.context.nodes), ("Pod", world.context.pods)):
        for key in [key for key, _ in store.items()]:
            world.delete(kind, key.removeprefix("default/"))
    table, nodes = model.placements.bound, model.nodes
    parts = (model.placements, table, table._own_namespace, table._any_namespace, nodes.verdicts)
    assert not any(each.any() for each in vars(table).pop("_arrays").values())
    kept = [v for part in (*parts, nodes) for v in vars(part).values() if isinstance(v, dict)]
    assert len(kept) > 10
    assert not any(kept)
    columns = [each.column for each in nodes.verdicts._kept.values()]
    assert not any(each.values.any() for each in (*columns, nodes.exists, nodes.cordoned))


async def test_a_long_scan_for_a_new_selector_is_finished_between_the_calls(world):
    world.add(*(raw_pod(f"p{at}", cpu="0", nodeName="ab"[at % 2]) for at in range(1500)))
    world.context.wait_budget.left = lambda: 0
    pod = record(affinity=APART)
    with pytest.raises(Blocked) as blocked:
        feasible(world, pod)
    assert blocked.value.provisional
    await asyncio.wait_for(world.context.deferred.runner, 30)
    assert feasible(world, pod) == "c"


def test_terms_that_cannot_match_a_pod_cost_it_nothing(world):
    for at in range(6000):
        affinity = required("podAntiAffinity", term(f"app-{at}", namespaceSelector={}))
        world.show(raw_pod(f"p{at}", nodeName="gone", affinity=affinity))
    assert feasible(world, record()) == "abc"


def test_the_live_model_does_not_guess_a_namespace_s_labels(world):
    by_name = {"matchLabels": {"kubernetes.io/metadata.name": "default"}}
    by_team = term("db", namespaceSelector={"matchLabels": {"team": "blue"}})
    world.add(raw_pod("old", nodeName="a", affinity=preferred("podAffinity", by_team)))
    named = required("podAntiAffinity", term("db", namespaceSelector=by_name))
    assert feasible(world, record(affinity=named)) == "bc"
    assert scores(world, record(), "bc") == [0, 0]
    pod = record(affinity=required("podAntiAffinity", by_team))
    with pytest.raises(Blocked):
        feasible(world, pod)
    world.context.model.namespaces.labels = {"default": {"team": "blue"}}
    assert feasible(world, pod) == "bc"


def test_a_pod_with_hundreds_of_terms_is_too_much_work_to_judge(world):
    def avoiding(count):
        terms = [term(f"app-{at}") for at in range(count)]
        return record(affinity=required("podAntiAffinity", *terms))

    assert feasible(world, avoiding(50)) == "abc"
    with pytest.raises(Blocked) as blocked:
        feasible(world, avoiding(250))
    assert (blocked.value.refusal.rule, blocked.value.provisional) == ("limit", False)
