"""doctor and pending on the PriorityClass for pods with local data."""

import pytest

from extender.advice.doctor.priorities import unprotected_workloads
from extender.advice.installations import OUR_LABEL
from extender.advice.priorities import PRIORITY_CLASSES
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from tests.support.advice import by_pod, inspection_of

OURS = {"metadata": {"name": "ours", "labels": dict([OUR_LABEL])}, "value": 1000}


@pytest.fixture(autouse=True)
def installed_class(world):
    world.client.objects[PRIORITY_CLASSES] = {"items": [OURS]}


def owned(world, name, kind, *claims, **spec):
    world.pod(name, *claims, **spec)
    owner = {"kind": kind, "uid": f"uid-{kind}", "controller": True}
    world.patch("Pod", name, metadata={"ownerReferences": [owner]})


async def findings(world):
    inspection = inspection_of(world)
    await inspection.fill()
    return [each async for each in unprotected_workloads(inspection)]


async def test_doctor_names_only_workloads_with_local_data_and_no_raised_priority(world):
    world.bound("local", ["a"])
    world.bound("mirror", ["a", "b"])
    for node in "ab":
        world.patch("Node", node, metadata={"labels": {"zone": "x"}})
    zonal = csi.local_persistent_volume("zonal", GIB, "", {"zone": "x"}, "ebs")
    world.add(zonal, objects.bound_claim("zonal", GIB, "zonal", ""))
    owned(world, "cloud-0", "StatefulSet", "zonal", nodeName="a")
    owned(world, "raised-0", "StatefulSet", "local", nodeName="a", priority=5)
    owned(world, "agent-x", "DaemonSet", "local", nodeName="a")
    owned(world, "stateless-0", "StatefulSet", nodeName="a")
    world.pod("bare", "local", nodeName="a")
    assert await findings(world) == []
    owned(world, "pg-1", "Cluster", "local", nodeName="a")
    owned(world, "wiki-5f-x", "ReplicaSet", "mirror", labels={"pod-template-hash": "5f"})
    (finding,) = await findings(world)
    assert "no raised priority: Cluster default/pg, Deployment default/wiki." in finding.message
    assert finding.level == "warning"
    assert finding.fix.startswith("kubectl patch -n default deployment wiki")
    assert '"priorityClassName":"ours"' in finding.fix

    usual = {"metadata": {"name": "usual"}, "value": 5, "globalDefault": True}
    world.client.objects[PRIORITY_CLASSES] = {"items": [usual]}
    (finding,) = await findings(world)
    assert "StatefulSet default/raised" in finding.message
    assert finding.fix.startswith("kubectl create priorityclass")


async def test_the_finding_stays_short_for_many_workloads(world):
    world.bound("local", ["a"])
    for number in range(100):
        owned(world, f"db{number}-0", "StatefulSet", "local", nodeName="a")
    (finding,) = await findings(world)
    assert finding.message.startswith("100 workloads have")
    assert len(finding.message) < 500


@pytest.mark.parametrize(
    ("neighbour", "claims", "own", "helps"),
    [
        ({}, [], {}, True),
        ({"priority": 999}, [], {}, True),
        ({"priority": 1000}, [], {}, False),
        ({"priority": -1}, [], {}, False),
        ({}, ["theirs"], {}, False),
        ({}, [], {"cpu": "5"}, False),
        ({}, [], {"priority": 1000}, False),
    ],
)
async def test_pending_gives_the_class_only_where_it_helps(world, neighbour, claims, own, helps):
    world.bound("data", ["a"])
    world.bound("theirs", ["a"])
    world.pod("neighbour", *claims, nodeName="a", cpu="3", **neighbour)
    for name in ("db", "twin"):  # Trying the first without its neighbour must not free the second.
        world.pod(name, "data", **{"cpu": "3"} | own)
    for each in (await by_pod(world, "pending")).values():
        assert each["cause"] == "cpu"
        assert ("priorityClassName: ours" in each["causes"][0]["remedy"]) == helps
