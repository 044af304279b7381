import asyncio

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
    # Stopping the plugin is what ends its calls and closes its connections.
    running = [asyncio.create_task(world.service.plugins[1].run()) for world in worlds]
    await asyncio.sleep(0)
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)


@pytest.fixture
def world(make_world):
    return make_world()
