import pytest

from extender.sandbox import objects
from tests.support.world import World

# a and b share a zone, c only their region, d nothing, and e has no labels.
PLACES = {"a": ("one", "east"), "b": ("one", "east"), "c": ("two", "east"), "d": ("one", "west")}


@pytest.fixture
async def make_world():
    worlds = []

    def make(**settings):
        world = World(**settings)
        world.add(*(objects.zoned_node(name, *place) for name, place in PLACES.items()))
        world.add(objects.node("e"))
        worlds.append(world)
        return world

    yield make
    for world in worlds:
        await world.service.policies.close()


@pytest.fixture
def world(make_world):
    return make_world()
