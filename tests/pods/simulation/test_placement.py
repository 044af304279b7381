"""The what-if under the commands. tests/advice has the commands themselves."""

import pytest

from extender.pods.cluster import matches
from extender.pods.simulation.placement import PodSimulation
from extender.sandbox import objects
from tests.support.model import (
    ZONE,
    by_node,
    feasible,
    preferred,
    raw_pod,
    record,
    required,
    small_cluster,
    term,
)


@pytest.fixture
def world():
    return small_cluster()


async def placed(simulation, pod):
    simulation.assume(pod)
    judgement = await simulation.judge(pod)
    return simulation.place(pod, judgement) if judgement.passes else None


async def test_the_live_model_stays_as_it_was(world):
    live, simulation = world.context.model, PodSimulation(world.service)
    world.add(raw_pod("moved", cpu="3", nodeName="a"), raw_pod("deleted", cpu="2", nodeName="b"))
    pods = world.context.pods
    simulation.cordon("a")
    simulation.delete(pods.get("default/deleted"))
    assert await placed(simulation, simulation.unassign(pods.get("default/moved"))) == "b"
    assert await placed(simulation, record(cpu="4")) == "c"
    assert by_node(world, simulation.model.free("cpu")) == {"a": 4000, "b": 1000, "c": 0}
    assert by_node(world, live.free("cpu")) == {"a": 1000, "b": 2000, "c": 4000}
    assert [feasible(world, record("next"), each) for each in (live, simulation.model)] == [
        "abc",
        "b",
    ]


async def test_pods_are_placed_by_kube_scheduler_s_soft_scores(world):
    simulation = PodSimulation(world.service)
    world.patch("Node", "a", spec={"taints": [{"key": "k", "effect": "PreferNoSchedule"}]})
    assert await placed(simulation, record("db", cpu="2")) == "b"
    near = preferred("podAffinity", term("db"))
    assert await placed(simulation, record("near", "web", affinity=near)) == "b"
    away = preferred("podAntiAffinity", term("db", ZONE))
    assert await placed(simulation, record("away", "web", affinity=away)) == "c"


async def test_the_limits_on_a_tenant_s_selectors_do_not_apply(world, monkeypatch):
    monkeypatch.setattr(matches, "MOST_TERMS", 3)
    simulation = PodSimulation(world.service)
    for app in ("web", "cache", "queue"):
        assert await placed(
            simulation, record(app, affinity=required("podAntiAffinity", term(app)))
        )


async def test_a_read_write_once_pod_claim_is_free_once_its_pod_is_unassigned(world):
    simulation = PodSimulation(world.service)
    claim = objects.bound_claim("solo", 1, "solo", "")
    claim["spec"]["accessModes"] = ["ReadWriteOncePod"]
    volumes = objects.pod("", "solo")["spec"]["volumes"]
    world.add(claim, objects.persistent_volume("solo", 1, "", "elsewhere.example"))
    world.add(raw_pod("owner", nodeName="a", volumes=volumes))
    assert await placed(simulation, record(volumes=volumes)) is None
    simulation.unassign(world.context.pods.get("default/owner"))
    assert await placed(simulation, record(volumes=volumes)) == "a"
