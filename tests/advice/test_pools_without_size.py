"""What the commands say of a local-path node that has no size."""

import re

import pytest

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.advice import ask, by_pod
from tests.support.local_path import PROVISIONER, folder_volume, sized_node
from tests.support.world import NODES, World

CLASS = "local-path"
NOTE = "free space was not checked on c, where the local-path pool has no size"


def cluster(*sizes):
    world = World()
    world.add(csi.csi_class(CLASS, PROVISIONER), *map(sized_node, NODES, sizes))
    return world


async def rows(world, *flags):
    lines = (await ask(world, "capacity", *flags)).text.splitlines()
    return {cells[0]: cells[1:] for cells in (re.split(r" {3,}", each.strip()) for each in lines)}


async def warnings(world):
    check = world.service.volumes.drivers[2].checks()["node capacity annotations"]
    return [each async for each in check if "but none on" in each.message]


async def test_capacity_tells_no_size_from_no_room():
    world = cluster("local-path=50Gi", "local-path=lots", "")
    shown = await rows(world)
    assert (shown["b"][-2:], shown["c"][-2:]) == (["0", "0"], ["no size", "any"])
    assert shown[CLASS] == ["3", "at least 50Gi", "0", "0", "50Gi, and no size on 1 node", "any"]
    assert (await rows(world, "--by", "hostname"))["c"][-2:] == ["no size", "any"]
    answer = (await ask(world, "capacity", "-o", "json")).json
    assert [each["hasSize"] for each in answer["pools"]] == [True, True, False]
    assert [(t["free"], t["nodesWithoutSize"]) for t in answer["totals"]] == [(50 * GIB, 1)]


async def test_a_dead_node_without_a_size_takes_nothing():
    world = cluster("local-path=50Gi", "local-path=0", "")
    world.patch("Node", "c", status={"conditions": [{"type": "Ready", "status": "Unknown"}]})
    shown = await rows(world)
    assert (shown["c"][-2:], shown[CLASS][-2:]) == (["no size", "0"], ["50Gi", "50Gi"])


@pytest.mark.parametrize("command", ["fit", "explain"])
@pytest.mark.parametrize(("size", "notes"), [("", [NOTE]), ("local-path=1Ti", [])])
async def test_space_that_was_not_checked_is_noted(file, command, size, notes):
    world = cluster("local-path=50Gi", "local-path=50Gi", size)
    path = file(objects.claim("data", 60 * GIB, CLASS), objects.pod("p", "data"))
    assert (await by_pod(world, command, "-f", path))["p"]["notes"] == notes
    assert (NOTE in (await ask(world, command, "-f", path)).text) is bool(notes)


async def test_so_is_that_for_a_claim_to_grow(file):
    world = cluster("", "", "")
    world.add(folder_volume("pv", GIB, "c"), objects.bound_claim("data", GIB, "pv", CLASS))
    path = file(objects.claim("data", 60 * GIB, CLASS), objects.pod("p", "data"))
    assert f"Claim default/data grows, but {NOTE}." in (await ask(world, "fit", "-f", path)).text


async def test_doctor_warns_of_sizes_on_only_some_nodes_and_keeps_a_node_s_others():
    (found,) = await warnings(cluster("local-path=50Gi", "fast=1Ti", ""))
    assert (found.level, "none on b, c," in found.message) == ("warning", True)
    assert found.fix.endswith("node b scheduling.extender/capacity=fast=1Ti,local-path=SIZE")


@pytest.mark.parametrize("sizes", [("", "", ""), ("local-path=1Ti", "local-path=0", "lots")])
async def test_doctor_accepts_sizes_on_no_node_or_on_all(sizes):
    assert await warnings(cluster(*sizes)) == []


async def test_doctor_asks_for_no_size_where_no_volume_goes():
    world = cluster("local-path=1Ti", "", "")
    taint = {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}
    world.patch("Node", "b", spec={"taints": [taint]})
    term = {"matchLabelExpressions": [{"key": "kubernetes.io/hostname", "values": ["a", "b"]}]}
    world.add(merged(csi.csi_class(CLASS, PROVISIONER), {"allowedTopologies": [term]}))
    assert await warnings(world) == []
    world.add(folder_volume("pv", GIB, "b"))
    assert ["none on b," in each.message for each in await warnings(world)] == [True]


async def test_explain_makes_up_no_free_space():
    world = cluster("local-path=50Gi", "local-path=50Gi", "")
    world.claim("data", 60, CLASS)
    world.pod("p", "data")
    (node,) = (await by_pod(world, "explain", "p"))["p"]["verdicts"][0]["nodes"]
    assert (node["name"], node["figures"]) == ("c", "needs 60Gi, free space not known")
