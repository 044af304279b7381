"""A new driver and a new rule get everything, with no edit to the package."""

import pytest

from extender.advice.capacity import usages
from extender.engine.rules import Rule, by_name
from extender.pods.framework.plugin import BindError
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support import toy
from tests.support.advice import by_pod
from tests.support.world import NODES, World, volume_of


def keep(world, raw):
    world.client.objects[f"/{raw['kind']}/{raw['metadata']['name']}"] = raw
    world.show(raw)


def shelf(world, node, free, boxes=()):
    figures = {"total": 20 * GIB, "free": free * GIB, "boxes": list(boxes)}
    keep(world, {"kind": "Shelf", "metadata": {"name": node}, **figures})


def box(world, name, node, gib):
    keep(world, {"kind": "Box", "metadata": {"name": name}, "node": node, "size": gib * GIB})


@pytest.fixture
def world():
    world = World(parts=toy.PARTS)
    world.add(objects.storage_class("toy", "toy.example"), *map(objects.node, NODES))
    for node, free in zip(NODES, (20, 20, 5), strict=True):
        shelf(world, node, free)
    world.claim("toy", 15, "toy")
    return world


def paint(world, node, state):
    world.add(objects.node(node, labels={"paint": state}))


async def test_filter_and_explain_and_the_metrics_have_both(world):
    paint(world, "b", "wet")
    pod = world.pod("p", "toy")
    result = await world.pipeline.filter(pod, NODES)
    assert (result.passed, result.refused) == (
        ["a"],
        {
            "b": "node(s) refused claim toy: the paint is wet",
            "c": "node(s) refused claim toy: not enough free space in the wooden pool for 15Gi",
        },
    )
    assert world.metric("extender_refusals_total", rule="wet-paint") == 1
    verdicts = (await by_pod(world, "explain", "p"))["p"]["verdicts"]
    assert [(each["rule"], each["waitsFor"], each["nodes"][0]["figures"]) for each in verdicts] == [
        ("", "", "needs 15Gi, 20Gi free"),
        ("capacity", "free space", "needs 15Gi, 5Gi free"),
        ("wet-paint", "the paint to dry", ""),
    ]


async def test_what_they_read_wakes_a_pod(world):
    paint(world, "a", "wet")
    for node in "ac":
        await world.pipeline.filter(world.pod(f"for-{node}", "toy"), [node])
    paint(world, "a", "dry")
    assert await world.woken() == ["for-a"]
    shelf(world, "c", 20)
    assert await world.woken() == ["for-c"]


def test_the_driver_s_room_is_promised_exactly_once(world):
    world.claim("rival", 15, "toy")
    world.claim("rest", 5, "toy")
    world.judge("toy", hold=True)
    assert "the room is held" in world.judge("rival").parked
    world.select("toy", "a")
    usage = usages(world.storage)[0]
    assert (usage.pool, usage.promised, usage.free) == ("wooden", 15 * GIB, 5 * GIB)
    for step in (
        lambda: box(world, volume_of("toy"), "a", 15),
        lambda: shelf(world, "a", 5, [volume_of("toy")]),
    ):
        step()
        assert (world.passing("rival"), world.passing("rest")) == (["b"], NODES)


async def test_its_volumes_pin_their_pods_in_filter_and_at_bind(world):
    box(world, "old", "c", 1)
    volume = objects.persistent_volume("old", GIB, "toy", "toy.example")
    world.add(volume, objects.bound_claim("old", GIB, "old", "toy"))
    pod = world.pod("p", "old")
    assert world.passing(pod=pod) == ["c"]
    with pytest.raises(BindError, match="no replica of its volume is there"):
        await world.service.binder.bind(pod.key, pod.uid, "a")


def test_two_drivers_share_a_node_and_a_pod(world):
    world.nodes(20, "bc")
    world.claim("lvm", 15)
    assert [world.passing(*each) for each in (["toy"], ["lvm"], ["toy", "lvm"])] == [
        ["a", "b"],
        ["b", "c"],
        ["b"],
    ]
    assert ("list", "toy.example", "shelves", "") in world.service.permissions()


def test_two_rules_cannot_have_one_name():
    with pytest.raises(ValueError, match="two rules are named wet-paint"):
        by_name([toy.wet_paint, Rule("wet-paint", "something else", "", "")])
