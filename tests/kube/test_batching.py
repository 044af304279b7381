"""When the claims are read in batches. The watch's side of it is in test_informer.py."""

import pytest

from extender.kube.batching import SHORTEST_RUN
from extender.kube.resources import CLAIMS
from tests.support.world import NODES


@pytest.fixture
def batching(world):
    world.nodes()
    return world.context.cache.batching(CLAIMS)


async def ask(world, name, gib, nodes=NODES):
    world.claim(name, gib)
    return await world.pipeline.filter(world.pod(name, name), nodes)


async def place(world, numbers, gap=0.04):
    for number in numbers:
        world.clock.now += gap
        assert (await ask(world, f"small{number}", 1)).passed == NODES
        world.select(f"small{number}", NODES[number % 3])


async def test_it_begins_with_the_twentieth_pod_in_a_row(world, batching):
    await place(world, range(19))
    assert not batching.is_on
    await place(world, [19])
    assert batching.is_on


async def test_a_gap_ends_the_run(world, batching):
    await place(world, range(SHORTEST_RUN))
    world.clock.now += 0.06
    assert not batching.is_on
    await place(world, [SHORTEST_RUN])
    assert not batching.is_on


async def too_large(world):
    assert not (await ask(world, "large", 500)).passed


async def kept_off_one_node_by_a_hold(world):
    await ask(world, "first", 10, ["a"])
    assert (await ask(world, "second", 10)).passed == ["b", "c"]


async def with_an_unseen_claim(world):
    assert (await world.pipeline.filter(world.pod("early", "unseen"), NODES)).parked


@pytest.mark.parametrize("pod", [too_large, kept_off_one_node_by_a_hold, with_an_unseen_claim])
async def test_a_pod_that_news_could_help_ends_the_run(world, batching, pod):
    await place(world, range(SHORTEST_RUN))
    assert batching.is_on
    await pod(world)
    assert not batching.is_on
