import pytest
from pydantic import ValidationError

from extender.sandbox.objects import GIB
from tests.support.csi import CsiWorld
from tests.support.world import NODES, World, volume_of


@pytest.fixture(params=["10%", "10Gi", "10.0 %", 10 * GIB])
def world(request):
    world = World(headroom=request.param)
    world.nodes(100)
    return world


def test_a_new_claim_leaves_the_headroom_free(world):
    for gib in (85, 90, 95, 101):
        world.claim(f"c{gib}", gib)
    assert world.passing("c85") == world.passing("c90") == NODES
    assert "it would leave less than the headroom of 10" in world.reason("c95")
    assert "not enough free space" in world.reason("c101")


def test_an_existing_volume_is_never_refused_for_it(world):
    world.node("a", 100, **{"lv-full": 99})
    world.bound("full", ["a"], 99)
    assert world.passing("full") == ["a"]


def test_nor_is_a_claim_that_has_its_node(world):
    world.claim("earlier", 95)
    world.select("earlier", "b")
    assert world.passing("earlier") == ["b"]


def test_promises_and_holds_count_against_it(world):
    for name in ("promised", "held", "last"):
        world.claim(name, 31)
    world.select("promised", "a")
    assert world.judge("held", nodes=["a"], hold=True).passed == ["a"]
    assert not world.judge("last", nodes=["a"]).passed
    world.select("held", "a")
    assert "headroom" in world.reason("last", nodes=["a"])


def test_every_replica_leaves_it(world):
    for node in "bc":
        world.node(node, 100, other=50)
    world.claim("twice", 45, "mirrored")
    assert world.passing("twice") == []


async def test_room_beyond_it_wakes_the_pod(world):
    world.claim("large", 95)
    await world.pipeline.filter(world.pod("p", "large"), NODES)
    world.node("b", 200, **{volume_of("other"): 1})
    assert await world.woken() == ["p"]


def test_it_holds_for_a_driver_that_publishes_its_capacity():
    world = CsiWorld(headroom="10%")
    world.claim("fits", 85)
    world.claim("over", 95)
    assert world.passing("fits") == NODES
    assert "headroom" in world.reason("over")


@pytest.mark.parametrize("value", ["100%", "-1%", "-1Gi", "ten", "nan%", "0.1"])
def test_a_senseless_one_is_refused(value):
    with pytest.raises(ValidationError, match="headroom"):
        World(headroom=value)
