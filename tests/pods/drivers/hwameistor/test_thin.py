import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.advice import ask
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


def written(world, name, data, metadata="1.00", size=10):
    """A thin pool in which nothing is provisioned, as when snapshots have filled it."""
    pool = Pool(1000 * GIB, thin_size=size * GIB, thin_ratio="2.0")
    pool.thin_data_percent, pool.thin_metadata_percent = data, metadata
    world.add(storage_node(name, {"HDD": pool}))


@pytest.mark.parametrize(
    ("data", "metadata", "words"),
    [
        ("100.00", "1.00", "the HDD thin pool is physically full"),
        ("100,00", "1,00", "the HDD thin pool is physically full"),
        ("5.00", "100", "the HDD thin pool is physically full"),
        ("NaN", "1.00", "readable overProvisionRatio and usage"),
    ],
)
def test_a_physically_full_thin_pool_takes_no_new_thin_volume(world, data, metadata, words):
    written(world, "a", data, metadata)
    world.claim("thin", 1, "thin")
    world.claim("thick", 1)
    world.bound("existing", ["a"], thin=True)
    assert words in world.reason("thin", nodes=["a"])
    assert world.passing("thick", "existing") == ["a"]


@pytest.mark.parametrize("source", [objects.clone_source("data"), objects.snapshot_source("snap")])
async def test_a_thin_copy_waits_until_the_full_pool_is_extended(world, source):
    written(world, "a", "100.00")
    world.bound("data", ["a"], thin=True)
    world.snapshot("snap", "data", ["a"], thin=True)
    world.claim("copy", 1, "thin", dataSource=source)
    refused = (await world.pipeline.filter(world.pod("p", "copy"), ["a"])).refused
    assert "physically full" in refused["a"]
    written(world, "a", "50.00")
    assert await world.woken() == ["p"]


def test_a_thin_claim_that_joins_a_pair_needs_real_space_only_where_it_is_made(world):
    world.bound("old", ["a", "b"], group="g")
    world.add(objects.volume_group("g", ["old"], ["a", "b"]))
    world.claim("data", 15, "thin")
    written(world, "a", "10.00")
    written(world, "b", "100.00")
    assert world.passing("old", "data") == ["a"]
    written(world, "b", "10.00", size=5)
    assert "on every node of LocalVolumeGroup g" in world.reason("old", "data", nodes=["a"])
    written(world, "a", "100.00")
    assert "physically full" in world.reason("old", "data", nodes=["a"])


def test_a_claim_on_a_physically_full_pool_is_not_pinned_since_the_driver_makes_it(world):
    world.add(objects.node("a"))
    written(world, "a", "100.00")
    world.claim("data", 1, "thin")
    world.select("data", "a")
    assert world.metric("extender_pinned_claims") == 0


def test_thin_pools_rank_by_real_space_and_a_nearly_full_one_last(world):
    written(world, "a", "90.00", size=500)
    written(world, "b", "50.00")
    written(world, "c", "0.00")
    world.claim("data", 1, "thin")
    assert world.scores("data") == [0, 5, 10]
    assert world.passing("data") == ["a", "b", "c"]


async def test_capacity_and_doctor_show_how_full_a_thin_pool_is(world):
    for name, percent in [("a", "100.00"), ("b", "85.50"), ("c", "10.00")]:
        world.add(objects.node(name))
        written(world, name, percent)
    pools = (await ask(world, "capacity", "-o", "json")).json["pools"]
    thin = [each for each in pools if each["pool"] == "HDD thin"]
    assert [(each["state"], each["writtenPercent"], each["largestVolume"]) for each in thin] == [
        ("Full", 100, 0),
        ("Ready", 85.5, 20 * GIB),
        ("Ready", 10, 20 * GIB),
    ]
    assert "85.5% written" in (await ask(world, "capacity")).text
    full, nearly = [each async for each in world.hwameistor.checks()["thin pools"]]
    assert (full.level, nearly.level) == ("failure", "warning")
    assert "node b is nearly full: 85.5% of its data space" in nearly.message
