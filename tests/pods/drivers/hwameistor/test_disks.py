import pytest
from hypothesis import given
from hypothesis import strategies as st

from extender.sandbox import objects
from extender.sandbox.objects import DISK_DRIVER, GIB, SELECTED_NODE
from extender.sandbox.pools import Disks, disk_node
from tests.support.world import NODES, World, volume_of


def disks(world, name, *sizes, state="Ready", **taken):
    world.add(disk_node(name, {"HDD": Disks([size * GIB for size in sizes], taken)}, state))


def claims(world, *sizes, prefix="c"):
    for at, size in enumerate(sizes):
        world.claim(f"{prefix}{at}", size, "raw")
    return [f"{prefix}{at}" for at in range(len(sizes))]


@pytest.mark.parametrize(
    ("sizes", "requests", "fits"),
    [
        ([10], [10], True),
        ([10], [11], False),
        ([10, 10], [15], False),
        ([100], [1, 1], False),
        ([10, 50], [40, 10], True),
        ([10, 50], [40, 20], False),
        ([], [1], False),
    ],
)
def test_each_claim_needs_a_whole_disk_and_no_storage_node(world, sizes, requests, fits):
    disks(world, "a", *sizes)
    assert world.passing(*claims(world, *requests), nodes=["a"]) == ["a"] * fits


def test_each_node_is_told_why(world):
    disks(world, "a", 5, 50, other=1)
    disks(world, "b", 50, state="Offline")
    world.add(disk_node("c", {"SSD": Disks([50 * GIB])}))
    refused = world.judge(*claims(world, 10), nodes=[*NODES, "d"]).refused
    assert [
        reason.removeprefix("node(s) refused claim c0: ") for _, reason in sorted(refused.items())
    ] == [
        "not enough free HDD disks for 10Gi",
        "no Ready LocalDiskNode",
    ] * 2


def test_a_claim_mounted_twice_needs_one_disk(world):
    disks(world, "a", 10)
    assert world.passing(*claims(world, 5) * 2) == ["a"]


def test_min_cap_raises_the_request(world):
    disks(world, "a", 10)
    disks(world, "b", 50)
    world.add(objects.disk_class("raw", minCap=str(20 * GIB)))
    assert world.passing(*claims(world, 1)) == ["b"]
    world.add(objects.disk_class("raw", minCap="20Gi"))
    assert world.passing(*claims(world, 1)) == ["a", "b"], "the driver reads that as 0"


def test_a_raw_disk_is_for_one_node(world):
    world.claim("many", 1, "raw", accessModes=["ReadWriteMany"])
    assert world.reason("many").endswith("a raw disk is only ReadWriteOnce")


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"diskType": None}, "diskType of StorageClass raw is missing"),
        ({"diskType": "nvme"}, "diskType of StorageClass raw is 'nvme'"),
        ({"minCap": str(2**51)}, "minCap of StorageClass raw is '2251799813685248'"),
    ],
)
def test_a_bad_class_is_named(world, parameters, words):
    world.add(objects.disk_class("raw", **parameters))
    assert words in world.reason(*claims(world, 1))


def bound_disk(world, claim, node):
    world.add(
        objects.disk_volume(f"disk-{claim}", GIB, node),
        objects.persistent_volume(f"pv-{claim}", GIB, "raw", DISK_DRIVER, f"disk-{claim}"),
        objects.bound_claim(claim, GIB, f"pv-{claim}", "raw"),
    )


def test_a_bound_disk_pins_its_pod(world):
    for name in NODES:
        disks(world, name, 10, **{"disk-data": 0})
    bound_disk(world, "data", "b")
    assert world.passing("data") == ["b"]
    world.delete("LocalDiskVolume", "disk-data")
    assert "LocalDiskVolume disk-data does not exist" in world.reason("data")


def test_a_pod_may_mix_both_kinds_and_is_scored_by_its_lvm_claim_alone(world):
    for name, size in zip(NODES, (10, 20, 100), strict=True):
        world.node(name, size)
    disks(world, "a", 10)
    disks(world, "b", 10)
    disks(world, "d", 10)
    world.claim("lvm", 5)
    (raw,) = claims(world, 5)
    assert world.passing("lvm", raw, nodes=[*NODES, "d"]) == ["a", "b"]
    assert (world.scores("lvm", raw), world.scores(raw)) == (world.scores("lvm"), [0, 0, 0])


async def test_the_last_disk_is_promised_once_from_filter_to_node_status(world):
    disks(world, "a", 10, 50)
    first, rival, rest = claims(world, 20, 11, 10)
    name = volume_of(first)
    world.judge(first, hold=True)
    assert "the disks are held" in world.judge(rival).parked
    for step in (
        lambda: world.select(first, "a"),
        lambda: world.add(objects.disk_volume(name, 20 * GIB, "a")),
        world.restart,
    ):
        step()
        assert [world.passing(each) for each in (first, rival)] == [["a"], []]
        assert "does not list the volume of an earlier claim" in world.judge(rest).parked
    await world.pipeline.filter(world.pod("next", rest), NODES)
    disks(world, "a", 10, 50, **{name: 1})
    assert await world.woken() == ["next"]
    assert [world.passing(each) for each in (first, rival, rest)] == [["a"], [], ["a"]]

    await world.pipeline.filter(world.pod("p", rival), NODES)
    world.delete("PersistentVolumeClaim", first)
    world.delete("LocalDiskVolume", name)
    assert await world.woken() == []
    disks(world, "a", 10, 50)
    assert await world.woken() == ["p"]


@given(
    sizes=st.lists(st.integers(1, 6), max_size=5), requests=st.lists(st.integers(1, 6), max_size=6)
)
def test_a_claim_passes_exactly_when_the_driver_can_serve_it_and_those_before(sizes, requests):
    world = World()
    disks(world, "a", *sizes)
    admitted = []
    for claim, request in zip(claims(world, *requests), requests, strict=True):
        result = world.judge(claim, nodes=["a"])
        passes = bool(result.passed or result.parked)
        for order in (list, reversed, sorted):
            driver, served = Disks(sizes), True
            for at, size in enumerate(order([*admitted, request])):
                if served := served and (disk := driver.smallest_for(size)) is not None:
                    driver.taken[str(at)] = disk
            assert passes == served
        if passes:
            world.select(claim, "a")
            admitted.append(request)


async def test_a_pod_s_own_claims_take_their_disks_one_after_another(world):
    disks(world, "a", 10, 10, 10)
    *first, last = own = claims(world, 5, 5, 5)
    (rival,) = claims(world, 5, prefix="rival")
    pod, taken = world.pod("p", *own), {}
    for at, claim in enumerate(first):
        assert "one after another" in (await world.pipeline.filter(pod, ["a"])).parked
        assert await world.written() == {claim: {SELECTED_NODE: "a"}}
        world.add(objects.disk_volume(volume_of(claim), 5 * GIB, "a"))
        assert not (await world.pipeline.filter(pod, ["a"])).passed
        assert (await world.written(), await world.woken()) == ({}, [])
        taken[volume_of(claim)] = at
        disks(world, "a", 10, 10, 10, **taken)
        assert not world.judge(rival, nodes=["a"]).passed
        assert await world.woken() == ["p"]
    assert (await world.pipeline.filter(pod, ["a"])).passed == ["a"]
    assert SELECTED_NODE not in world.annotations(last)


async def test_a_disk_stays_held_between_the_writes_to_its_pod_s_two_claims(world):
    world.nodes()
    disks(world, "a", 10, 10)
    world.claim("log", 1)
    first, rival = claims(world, 5, 5)
    assert (await world.pipeline.filter(world.pod("p", "log", first), ["a"])).passed == ["a"]
    world.select("log", "a")
    assert not world.judge(rival, nodes=["a"]).passed
