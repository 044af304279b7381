"""A node that is gone gives its position up, and whatever takes that position starts clean."""

import pytest

from extender.pods.scheduling.service import FORGET_NODES_INTERVAL
from extender.sandbox import objects
from tests.support.world import NODES, World


@pytest.fixture
def world():
    return World()


def come(world, *names):
    for name in names:
        world.add(objects.zoned_node(name, "one"))
        world.node(name)


def go(world, *names):
    for name in names:
        world.delete("Node", name)
        world.delete("LocalStorageNode", name)
    world.advance(FORGET_NODES_INTERVAL)


async def test_nodes_that_came_and_went_leave_no_longer_masks(world):
    come(world, *NODES)
    for wave in range(3):
        names = [f"n{wave}-{number}" for number in range(100)]
        come(world, *names)
        world.claim("data", 1)
        assert (await world.pipeline.filter(world.pod("p", "data"), names)).passed == names
        world.delete("Pod", "p")
        world.delete("PersistentVolumeClaim", "data")
        go(world, *names)
    assert world.context.index.names == ["", *NODES]


def test_a_node_keeps_its_position_while_room_is_reserved_there(world):
    come(world, "a", "b")
    world.claim("data", 15)
    world.claim("rival", 15)
    world.judge("data", nodes=["a"], hold=True)
    go(world, "a")
    come(world, "c", "a")
    assert world.passing("rival") == ["b", "c"]
    world.delete("PersistentVolumeClaim", "data")
    assert world.passing("rival") == NODES


async def test_a_pod_is_woken_for_a_new_node_in_the_place_of_one_that_it_was_not_offered(world):
    come(world, "a", "b")
    world.claim("data", 50)
    await world.pipeline.filter(world.pod("p", "data"), ["b"])
    go(world, "a")
    world.node("c", 100)
    assert (world.context.index.names, await world.woken()) == (["", "c", "b"], ["p"])
