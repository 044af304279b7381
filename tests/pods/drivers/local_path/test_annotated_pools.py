"""Classes whose provisioner publishes no capacity."""

import pytest

from extender.advice.capacity import usages
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.local_path import PROVISIONER, folder_volume, sized_node
from tests.support.world import NODES, World, volume_of

CLASS = "local-path"


def cluster(*sizes, provisioner=PROVISIONER, **settings):
    world = World(**settings)
    world.add(csi.csi_class(CLASS, provisioner), *map(sized_node, NODES, sizes))
    world.claim("data", 60, CLASS)
    return world


def make(world, claim, node, gib, **spec):
    reference = {"namespace": "default", "name": claim, "uid": f"uid-{claim}"}
    volume = folder_volume(volume_of(claim), gib * GIB, node)
    world.add(merged(volume, {"spec": {"claimRef": reference, **spec}}))


def free(world):
    return [each.free // GIB for each in usages(world.storage)]


async def findings(world):
    check = world.service.volumes.drivers[2].checks()["node capacity annotations"]
    return [each.message async for each in check]


@pytest.mark.parametrize("order", [list, reversed])
async def test_a_volume_counts_once_from_its_claim_s_node_until_it_is_deleted(order):
    world = cluster(*["local-path=100Gi"] * 3)
    world.claim("old", 50, CLASS)
    world.select("old", "a")
    assert free(world) == [50, 100, 100]
    make(world, "old", "a", 50)
    assert free(world) == [50, 100, 100]
    world.restart(order)
    assert (free(world), world.passing("data")) == ([50, 100, 100], ["b", "c"])
    world.delete("PersistentVolumeClaim", "old")
    await world.pipeline.filter(world.pod("p", "data"), ["a"])
    world.delete("PersistentVolume", volume_of("old"))
    assert await world.woken() == ["p"]


def test_a_volume_may_name_its_node_by_field_and_may_grow():
    world = cluster(*["local-path=100Gi"] * 3)
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["b"]}]}
    make(world, "old", "", 10, nodeAffinity={"required": {"nodeSelectorTerms": [term]}})
    world.patch("PersistentVolume", volume_of("old"), spec={"capacity": {"storage": "70Gi"}})
    assert free(world) == [100, 30, 100]


def test_holds_and_headroom_apply():
    world = cluster("local-path=100Gi", "local-path=65Gi", "local-path=0", headroom="10%")
    assert world.passing("data", hold=True) == ["a"]
    world.claim("next", 60, CLASS)
    assert "the room is held" in world.judge("next").parked


def test_a_node_without_a_size_refuses_nothing_and_the_least_used_ranks_first():
    world = cluster("", "", "other=1Gi", headroom="10%")
    make(world, "huge", "a", 5000)
    make(world, "large", "c", 1000)
    first, second, third = world.scores("data")
    assert (world.passing("data"), second > third > first) == (NODES, True)


def test_a_node_without_a_size_does_not_flatten_the_scores_of_the_others():
    world = cluster("local-path=1000Gi", "local-path=200Gi", "")
    assert world.scores("data") == [10, 1, 10]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("local-path=lots", "'lots' is not a quantity"),
        ("500Gi", "is not like local-path=500Gi"),
        ("local-path=500", "neither 0 nor a size"),
        ("local-path=-5Gi", "neither 0 nor a size"),
        ("local-path=1Ti,local-path=2Ti", "twice"),
        ("local-path=1Ti,fast=", "is not a quantity"),
    ],
)
async def test_a_malformed_size_refuses_new_volumes_only(value, problem):
    world = cluster(value, "", "")
    assert problem in (await world.pipeline.filter(world.pod("p", "data"), ["a"])).refused["a"]
    assert [problem in each for each in await findings(world)] == [True]
    make(world, "old", "a", 1)
    world.add(objects.bound_claim("old", GIB, volume_of("old")))
    assert world.passing("old") == ["a"]
    world.add(sized_node("a", " local-path = 1Ti, "))
    assert await world.woken() == ["p"]


@pytest.mark.parametrize(
    ("provisioner", "ignored", "counted"),
    [
        ("openebs.io/local", "", True),
        ("any.example", "", True),
        ("kubernetes.io/no-provisioner", "", False),
        (PROVISIONER, PROVISIONER, False),
    ],
)
def test_any_class_that_a_node_names_is_counted(provisioner, ignored, counted):
    world = cluster("", "", "", provisioner=provisioner, ignored_drivers=ignored)
    world.add(sized_node("a", "local-path=10Gi"))
    assert world.passing("data") == NODES[counted:]
    world.add(objects.node("a"))
    assert world.passing("data") == NODES


def test_a_driver_that_starts_to_publish_takes_its_class_back():
    world = cluster(*["local-path=10Gi"] * 3, provisioner="any.example")
    world.add(csi.csi_driver("any.example"), csi.figure("all", CLASS, {}, 100 * GIB))
    assert (world.passing("data"), free(world)) == (NODES, [100] * 3)


def test_an_available_volume_needs_no_room_and_keeps_the_pod_on_its_node():
    world = cluster(*["local-path=60Gi"] * 3)
    world.add(merged(folder_volume("kept", 60 * GIB, "b"), {"status": {"phase": "Available"}}))
    assert world.passing("data") == ["b"]


async def test_doctor_s_warnings():
    world = cluster("local-path=10Gi", "local-pth=1Ti", "")
    make(world, "old", "a", 20)
    world.pod("stray", "data", schedulerName="default-scheduler")
    expected = [
        "above its size of 10Gi",
        "none on b, c",
        "did you mean local-path",
        "default/stray",
    ]
    for words, message in zip(expected, await findings(world), strict=True):
        assert words in message


@pytest.mark.parametrize("size", ["local-path=200Gi", ""])
def test_packing_ranks_the_fullest_pool_first(size):
    world = cluster(size, size, size, packing=True)
    make(world, "small", "a", 10)
    make(world, "large", "b", 100)
    assert world.scores("data") == [1, 10, 0]


def test_packing_leaves_a_small_pool_empty_and_sends_a_burst_to_one_node():
    world = cluster("local-path=200Gi", "local-path=200Gi", "local-path=70Gi", packing=True)
    world.claim("first", 1, CLASS)
    world.passing("first", nodes=["b", "c"], hold=True)
    assert world.scores("data") == [0, 10, 0]
