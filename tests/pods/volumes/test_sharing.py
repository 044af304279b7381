"""Volumes that several nodes can attach: detached pairs, and dataset caches."""

import pytest

from extender.pods.framework.plugin import BindError
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support.world import NODES


@pytest.fixture
def world(world):
    world.nodes(20)
    world.bound("data", ["a", "b"])
    return world


async def test_the_second_pod_waits_for_the_first_and_follows_it(world):
    one, two = world.pod("one", "data"), world.pod("two", "data")
    assert (await world.pipeline.filter(one, NODES)).passed == ["a", "b"]
    world.advance(2)
    assert "must follow it" in (await world.pipeline.filter(two, NODES)).parked
    await world.service.binder.bind(one.key, one.uid, "b")
    assert (await world.woken(), world.passing(pod=two)) == (["two"], ["b"])
    with pytest.raises(BindError, match="must follow it"):
        await world.service.binder.bind(two.key, two.uid, "a")

    world.patch("Pod", "one", spec={"nodeName": "b"})
    world.restart()
    refused = (await world.pipeline.filter(two, ["a"])).refused
    assert refused["a"].endswith("it attaches to one at a time")
    world.patch("Pod", "one", status={"phase": "Succeeded"})
    assert (await world.woken(), world.passing(pod=two)) == (["two"], ["a", "b"])


@pytest.mark.parametrize("end", ["deleted", "refused", "timed out"])
async def test_a_pod_that_does_not_arrive_frees_the_other(world, end):
    one = world.pod("one", "data")
    await world.pipeline.filter(one, NODES)
    world.advance(2)
    await world.pipeline.filter(world.pod("two", "data"), NODES)
    if end == "deleted":
        world.delete("Pod", "one")
    elif end == "refused":
        await world.pipeline.filter(one, ["c"])
    else:
        world.advance(120)
    assert await world.woken() == ["two"]


def test_a_pod_that_sits_where_there_is_no_replica_draws_nobody(world):
    world.pod("stray", "data", nodeName="c")
    assert world.passing("data") == ["a", "b"]


async def test_a_dataset_s_next_copy_needs_room_and_holds_it_once(world):
    world.add(*objects.dataset("images", 15 * GIB, ["a"]))
    world.node("a", 20, images=15)
    world.node("c", 10)
    world.claim("rival", 10)
    for name in ("one", "two"):
        result = await world.pipeline.filter(world.pod(name, "images"), NODES)
        assert result.passed == ["a", "b"]
    assert result.refused["c"].endswith("for a copy of 15Gi")
    assert "the room is held" in world.judge("rival", nodes=["b"]).parked
    for name in ("one", "two"):
        world.patch("Pod", name, spec={"nodeName": "a"})
    assert world.passing("rival", nodes=["b"]) == ["b"]

    await world.pipeline.filter(world.pod("three", "images"), ["b"])
    world.add(objects.dataset("images", 15 * GIB, ["a", "b"])[0])
    assert not world.context.ledger.tentative
    assert "not enough free space" in world.reason("rival", nodes=["b"])
