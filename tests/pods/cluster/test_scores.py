"""Each expected figure is worked out from kube-scheduler's formula, times the plugin's weight."""

import pytest

from tests.support.model import (
    HOST,
    PREFERRED,
    ZONE,
    owned_by,
    preferred,
    raw_pod,
    record,
    required,
    scores,
    spread,
    term,
)

NO_REQUESTS = [{"name": "main", "resources": {"requests": {"cpu": "0", "memory": "0"}}}]
SOFT_TAINTS = [{"key": key, "effect": "PreferNoSchedule"} for key in ("one", "two")]


def idle(name, node, app="db", **options):
    return raw_pod(name, app, nodeName=node, containers=NO_REQUESTS, **options)


def test_least_allocated_and_balanced_allocation(world):
    world.add(raw_pod("old", cpu="2", nodeName="a"))
    # On a, 25% and 99% are left, and the shares in use are 0.75 apart. Elsewhere 75%, and 0.25.
    assert scores(world, record(cpu="1")) == [0, 50, 50]


def test_a_pod_without_requests_is_scored_as_a_small_one_and_not_for_balance(world):
    plain = [{"name": "main"}]
    world.add(*(raw_pod(f"p{at}", containers=plain, nodeName="a") for at in range(9)))
    assert scores(world, record(containers=plain)) == [0, 11, 11]  # 75% of CPU left, against 97%.


@pytest.mark.parametrize(
    ("tolerations", "expected"),
    [([], [0, 150, 300]), ([{"key": "one", "operator": "Exists"}], [0, 300, 300])],
)
def test_prefer_no_schedule(world, tolerations, expected):
    world.patch("Node", "a", spec={"taints": SOFT_TAINTS})
    world.patch("Node", "b", spec={"taints": SOFT_TAINTS[:1]})
    assert scores(world, record(tolerations=tolerations)) == expected


@pytest.mark.parametrize(("among", "expected"), [("abc", [200, 50, 0]), ("bc", [200, 0])])
def test_preferred_node_affinity_is_normalised_over_the_given_nodes(world, among, expected):
    def wish(weight, key, value):
        expression = {"key": key, "operator": "In", "values": [value]}
        return {"weight": weight, "preference": {"matchExpressions": [expression]}}

    affinity = {"nodeAffinity": {PREFERRED: [wish(30, HOST, "a"), wish(10, ZONE, "x")]}}
    assert scores(world, record(affinity=affinity), among) == expected


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        ({}, preferred("podAffinity", term("db", ZONE)), [200, 200, 0]),
        ({}, preferred("podAntiAffinity", term("db")), [0, 200, 200]),
        (preferred("podAntiAffinity", term("db", ZONE)), {}, [0, 0, 200]),
        (preferred("podAntiAffinity", term("web")), {}, [0, 0, 0]),
        (required("podAffinity", term("db")), {}, [200, 0, 0]),
        (
            preferred("podAffinity", term("db", ZONE), 40),
            preferred("podAntiAffinity", term("db"), 10),
            [150, 200, 0],
        ),
    ],
)
def test_pod_affinity_counts_the_terms_of_both_pods(world, theirs, ours, expected):
    world.add(idle("old", "a", affinity=theirs))
    assert scores(world, record(affinity=ours)) == expected


def test_schedule_anyway_gives_nothing_to_a_node_without_the_label(world):
    world.patch("Node", "b", metadata={"labels": {ZONE: None}})
    world.add(idle("p0", "a"), idle("p1", "a"), idle("p2", "c"))
    # 2 ln 4 rounds to 3, and ln 4 to 1.
    pod = record(topologySpreadConstraints=spread("db", when="ScheduleAnyway"))
    assert scores(world, pod) == [66, 0, 200]


@pytest.mark.parametrize(
    ("kind", "constraints", "expected"),
    [
        ("StatefulSet", [], [0, 44, 68]),  # ln 5 + ln 4 + 6, ln 4 + 6 and 6 round to 9, 7 and 6.
        ("Job", [], [0, 0, 0]),
        ("StatefulSet", spread("web"), [0, 0, 0]),
    ],
)
def test_the_system_defaults_spread_a_controller_s_pods_that_have_no_constraint(
    world, kind, constraints, expected
):
    snapshot = world.context.model.snapshot()
    snapshot.assign(record("old", containers=NO_REQUESTS, metadata=owned_by(kind)), "a")
    pod = record(metadata=owned_by(kind), topologySpreadConstraints=constraints)
    assert scores(world, pod, model=snapshot) == expected
