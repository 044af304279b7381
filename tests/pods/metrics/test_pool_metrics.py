"""The pools' bytes are those of `extender capacity`, and the largest claim is one that fits."""

import math
import time
from collections import Counter

import pytest

from extender.pods.metrics.gauges import OTHERS
from extender.pods.metrics.pools import MOST_POOLS, MOST_THIN_POOLS
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node
from tests.support.advice import ask
from tests.support.csi import CsiWorld
from tests.support.local_path import PROVISIONER, folder_volume, sized_node
from tests.support.metrics import surveyed
from tests.support.moves import DEAD, Site
from tests.support.world import World

MIB = 2**20


def reserve(world, name, gib, storage_class, node):
    world.claim(name, gib, storage_class)
    world.pod(name, name)
    world.select(name, node)


def states(series, *labels):
    return {key[-1]: size for key, size in series.items() if key[:-1] == labels}


@pytest.fixture
def mixed():
    """Every driver, with a volume or a reservation in each kind of pool."""
    world = CsiWorld()
    world.add(csi.csi_class("san", csi.DRIVER, **{"topolvm.io/device-class": "san"}))
    world.publish("all", 300, "san", {"zone": "x"})
    world.add(csi.csi_class("local-path", PROVISIONER), sized_node("d", "local-path=50Gi"))
    world.add(folder_volume("folder", 20 * GIB, "d"), folder_volume("loose", 7 * GIB, "a"))
    thin = Pool(100 * GIB, {"v": 10 * GIB}, thin_size=20 * GIB, thin_data_percent="85.00")
    world.add(storage_node("a", {"HDD": thin}), storage_node("b", {"HDD": Pool(100 * GIB)}))
    world.add(disk_node("b", {"HDD": Disks([10 * GIB, 40 * GIB])}))
    world.provision("made", "b", 30)
    world.advance(3600)
    world.publish("b", 70)
    for name, gib, node in [("hdd", 5, "a"), ("raw", 4, "b"), ("lvm", 6, "c"), ("san", 8, "b")]:
        reserve(world, name, gib, name, node)
    reserve(world, "san-2", 2, "san", "c")
    reserve(world, "path", 3, "local-path", "d")
    return world


@pytest.mark.parametrize("trouble", [None, "NotReady", "gone"])
async def test_every_driver_s_totals_are_those_of_capacity(mixed, trouble, monkeypatch):
    monkeypatch.setattr(time, "time", mixed.context.unix_time)  # For the command's own copy.
    if trouble == "NotReady":
        mixed.patch("Node", "a", status=DEAD)
    elif trouble == "gone":
        mixed.delete("Node", "a")
    scraper = await surveyed(mixed)
    totals = (await ask(mixed, "capacity", "-o", "json")).json["totals"]
    fields = {"used": "used", "reserved": "promised", "free": "free", "unavailable": "unavailable"}
    expected = {(t["pool"], state): t[field] for t in totals for state, field in fields.items()}
    assert len(totals) == 6
    assert scraper.values("class_bytes") == expected
    summed = Counter()
    for (_, pool, state), size in scraper.values("pool_bytes").items():
        summed[pool, state] += size
    assert +summed == +Counter(expected)


async def test_each_kind_of_pool(mixed):
    scraper = await surveyed(mixed)
    series = scraper.gib("pool_bytes")
    assert states(series, "a", "HDD") == {"used": 30, "reserved": 5, "free": 65}
    assert states(series, "b", "HDD disks") == {"used": 0, "reserved": 10, "free": 40}
    assert states(series, "b", "lvm") == {"used": 30, "reserved": 0, "free": 70}
    assert states(series, "d", "local-path") == {"used": 20, "reserved": 3, "free": 27}
    assert states(series, "a", "local-path") == {"used": 7, "reserved": 0}
    assert {node for node, pool, _ in series if pool == "san"} == {"a (shared)"}
    assert states(series, "a (shared)", "san") == {"used": 0, "reserved": 10, "free": 290}
    counts = states(scraper.values("class_pools"), "local-path")
    assert counts == {"ready": 1, "unsized": 3, "unavailable": 0}
    assert scraper.values("thin_pool_written_ratio") == {("a", "HDD thin"): 0.85}


async def test_a_dead_node_s_room_is_not_free(site):
    site.volume("data", ["a"], 30)
    site.patch("Node", "a", status=DEAD)
    series = (await surveyed(site)).gib("pool_bytes")
    assert states(series, "a", "HDD") == {"used": 30, "reserved": 0, "free": 0, "unavailable": 70}


async def test_a_large_cluster_names_the_fullest_pools_of_each_class_and_sums_the_rest():
    world, count = World(), 2 * MOST_POOLS
    for number in range(count):
        thin = {"thin_size": GIB, "thin_data_percent": f"{number / 10:.2f}"}
        pools = {"HDD": Pool(1000 * GIB, {"v": number * GIB}, **thin)}
        pools |= {"SSD": Pool(GIB)} if number < 3 else {}
        world.add(objects.node(f"n{number}"), storage_node(f"n{number}", pools))
    scraper = await surveyed(world)
    series = scraper.gib("pool_bytes")
    named = {(node, pool) for node, pool, _ in series if node != OTHERS}
    assert len(named) == MOST_POOLS
    assert {node for node, pool in named if pool == "SSD"} == {"n0", "n1", "n2"}
    hdd = sorted(int(node[1:]) for node, pool in named if pool == "HDD")
    assert hdd == list(range(count - len(hdd), count))
    assert (OTHERS, "SSD", "free") not in series
    used = sum(size for key, size in series.items() if key[1:] == ("HDD", "used"))
    assert used == scraper.gib("class_bytes")["HDD", "used"] == sum(range(count)) + count
    written = {node for node, _ in scraper.values("thin_pool_written_ratio")}
    assert written == {f"n{number}" for number in range(count - MOST_THIN_POOLS, count)}


async def test_the_largest_claim_passes_filter_and_a_larger_one_does_not(mixed):
    largest = (await surveyed(mixed)).values("largest_claim_bytes")
    assert largest.pop("local-path") == math.inf
    assert largest.pop("ssd") == 0
    expected = {"hdd": 100, "mirrored": 65, "thin": 20, "raw": 40, "lvm": 100, "san": 290}
    assert {name: size / GIB for name, size in largest.items()} == expected
    for name, size in largest.items():
        mixed.add(objects.claim("just", int(size), name))
        mixed.add(objects.claim("over", int(size) + MIB, name))
        just, over = (mixed.judge(claim, prepared=True) for claim in ("just", "over"))
        assert just.passed or just.parked_by == "order", name  # A disk waits for the one before.
        assert (list(over.passed), over.parked) == ([], ""), name


async def test_the_largest_claim_follows_the_cluster(site):
    site.volume("one", ["b"], 20)
    site.volume("two", ["c"], 50)
    scraper = await surveyed(site)

    async def largest():
        return (await scraper.survey()).gib("largest_claim_bytes")["hdd"]

    assert await largest() == 100
    site.patch("Node", "a", spec={"unschedulable": True})
    assert await largest() == 80
    site.patch("Node", "b", status=DEAD)
    assert await largest() == 50
    site.delete("Node", "c")
    assert await largest() == 0
    site.patch("Node", "a", spec={"unschedulable": False})
    assert await largest() == 100
    assert not site.context.ledger.tentative


async def test_tainted_nodes_and_a_spent_budget_change_no_figure():
    site = Site(provider_budget="250ms")
    for number in range(800):  # Too many to match a pod against for free.
        site.add_node(f"n{number}")
        site.patch("Node", f"n{number}", spec={"taints": [{"key": "db", "effect": "NoSchedule"}]})
    site.context.wait_budget.spend(1)
    site.pod("picky", nodeSelector={"no": "such"}, tolerations=[{"operator": "Exists"}])
    scraper = await surveyed(site)
    assert site.context.deferred.runner
    assert scraper.gib("largest_claim_bytes")["mirrored"] == 100
    assert scraper.values("pending_pods") == {"node-affinity": 1}
