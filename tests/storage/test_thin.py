import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import volume_of


def thin_node(world, name="a", total=10, size=2, ratio="2.0", slots=1000, **provisioned):
    volumes = {volume: gib * GIB for volume, gib in provisioned.items()}
    world.add(storage_node(name, {"HDD": Pool(total * GIB, {}, slots, size * GIB, ratio, volumes)}))


@pytest.mark.parametrize(
    ("node", "gib", "words"),
    [
        ({}, 0.5, None),
        ({}, 4, None),
        ({}, 5, "not enough free space in the HDD thin pool for 5Gi"),
        ({"other": 1}, 4, "not enough free space in the HDD thin pool"),
        ({"total": 2}, 2, None),
        ({"total": 2}, 3, "larger than the HDD thin pool's limit for one volume"),
        ({"ratio": ""}, 3, "not enough free space"),
        ({"total": 200, "size": 100, "ratio": "1.15"}, 115, None),
        ({"slots": 1}, 1, "volume count"),
        ({"size": 0}, 1, "no HDD thin pool"),
        ({"ratio": "plenty"}, 1, "readable overProvisionRatio"),
    ],
)
def test_a_thin_claim_fits_or_says_why(world, node, gib, words):
    thin_node(world, **node)
    world.claim("data", gib, "thin")
    if words:
        assert words in world.reason("data", nodes=["a"])
    else:
        assert world.passing("data", nodes=["a"]) == ["a"]


def test_thin_and_thick_claims_share_slots_but_not_space(world):
    world.claim("thin", 4, "thin")
    world.claim("thick", 8)
    thin_node(world, "a")
    thin_node(world, "b", slots=2)
    thin_node(world, "c", ratio="plenty")
    assert (world.passing("thin", "thick"), world.passing("thick")) == (["a"], ["a", "b", "c"])


def test_thin_claims_are_scored_by_thin_space(world):
    thin_node(world, "a", total=100, size=2)
    thin_node(world, "b", total=10, size=10)
    world.claim("data", 1, "thin")
    assert world.scores("data", nodes=["a", "b"]) == [1, 10]


def test_thin_space_is_held_and_charged_until_the_thin_pool_lists_the_volume(world):
    thin_node(world)
    for name, gib in [("first", 3), ("rival", 2), ("rest", 1)]:
        world.claim(name, gib, "thin")
    world.judge("first", hold=True)
    assert world.judge("rival").parked
    world.select("first", "a")
    ahead = {"thinPool": {"totalProvisionedSize": 3 * GIB, "thinVolumes": [volume_of("first")]}}
    for step in (
        lambda: world.add(objects.local_volume(volume_of("first"), 3 * GIB, ["a"], thin=True)),
        lambda: world.patch(
            "LocalStorageNode", "a", status={"pools": {"LocalStorage_PoolHDD": ahead}}
        ),
    ):
        step()
        assert (world.passing("rival"), world.passing("rest")) == ([], ["a"])


async def test_a_higher_ratio_wakes_a_pod(world):
    thin_node(world)
    world.claim("data", 5, "thin")
    await world.pipeline.filter(world.pod("p", "data"), ["a"])
    thin_node(world, ratio="2.5")
    assert await world.woken() == ["p"]
