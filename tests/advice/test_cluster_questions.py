"""drain, pending and capacity."""

import pytest

from extender.errors import CommandError
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.advice import ask, by_pod
from tests.support.csi import CsiWorld
from tests.support.world import World


def run_on(world, node, name, *claims, owner="ReplicaSet", **spec):
    owners = [{"kind": owner, "uid": name, "controller": True}] * bool(owner)
    pod = objects.pod(name, *claims, nodeName=node, **spec)
    world.add(merged(pod, {"metadata": {"ownerReferences": owners}}))


async def results(world):
    return {
        name: (f["outcome"], f["node"]) for name, f in (await by_pod(world, "drain", "a")).items()
    }


async def test_drain_gives_each_pod_its_outcome(world):
    world.bound("mirror", ["a", "c"], published="a")
    world.bound("small", ["a"], 60, pool_class="SSD")
    world.bound("large", ["a"], 150)
    for name in ("mirror", "small", "large"):
        run_on(world, "a", name, name)
    run_on(world, "a", "agent", owner="DaemonSet")
    run_on(world, "a", "bare", owner="", tolerations=[{"operator": "Exists"}])
    run_on(world, "b", "bystander")
    found = await by_pod(world, "drain", "node/a")
    assert {name: each["outcome"] for name, each in found.items()} == {
        "agent": "stays",
        "bare": "moves",
        "large": "nowhere",
        "mirror": "moves",
        "small": "needs-migration",
    }
    assert (found["mirror"]["node"], found["bare"]["node"]) == ("c", "c")
    assert found["small"]["nodesWithRoom"] == ["b", "c"]
    assert found["small"]["volumes"] == [
        {"claim": "default/small", "volume": "pv-small", "size": 60 * GIB}
    ]
    text = (await ask(world, "drain", "a")).text
    for words in ("migrate small (60Gi); room on b, c", "no room to migrate 150Gi", "yourself"):
        assert words in text
    assert (world.client.created, world.client.patched) == ([], [])


async def test_drained_pods_and_migrations_take_room_from_each_other(world):
    for at in range(3):
        world.bound(f"v{at}", ["a"], 60, pool_class="SSD")
        run_on(world, "a", f"db{at}", f"v{at}")
        run_on(world, "a", f"web{at}", cpu="3")
    assert [outcome for outcome, _ in (await results(world)).values()] == [
        *("needs-migration", "needs-migration", "nowhere"),
        *("moves", "moves", "nowhere"),
    ]


async def test_pods_that_share_a_volume_need_one_migration(world):
    world.bound("shared", ["a"], 60, pool_class="SSD")
    for name in ("first", "second"):
        run_on(world, "a", name, "shared")
    assert list((await results(world)).values()) == [("needs-migration", "b")] * 2


async def test_another_driver_s_volume_cannot_be_migrated():
    world = CsiWorld()
    world.provision("data", "a", 60)
    world.publish("b", 50)
    run_on(world, "a", "db", "data")
    assert await results(world) == {"db": ("nowhere", None)}


async def test_drain_names_a_misspelt_node(world):
    world.add(objects.node("worker-1"))
    with pytest.raises(CommandError, match="there is no node worker1; did you mean worker-1"):
        await ask(world, "drain", "worker1")


async def test_pending_groups_pods_by_cause(world):
    for name in ("large", "larger"):
        world.claim(name, 200)
        world.pod(name, name)
    world.claim("slow", 1)
    world.select("slow", "a")
    world.pod("slow", "slow")
    world.pod("greedy", cpu="9")
    world.pod("lost", schedulerName="hwameistor")
    world.pod("running", nodeName="a")
    world.add(merged(objects.pod("abroad", cpu="9"), {"metadata": {"namespace": "shop"}}))
    groups = (await ask(world, "pending", "-A", "-o", "json")).json["groups"]
    assert [(each["cause"], each["pods"]) for each in groups] == [
        ("capacity", ["default/large", "default/larger"]),
        ("cpu", ["default/greedy", "shop/abroad"]),
        ("provisioning", ["default/slow"]),
        ("scheduler", ["default/lost"]),
    ]
    assert list(await by_pod(world, "pending", "-n", "shop")) == ["shop/abroad"]
    text = (await ask(world, "pending")).text
    assert "2 pods wait for free space. To free them: delete volumes" in text
    assert "short by 21Gi on a" in text


async def test_pending_says_where_it_looked(world):
    assert "No pod waits in default; -A" in (await ask(world, "pending")).text


async def test_capacity_names_promises_the_largest_volume_and_totals():
    world = World(headroom="10%")
    world.add(*map(objects.node, "abc"))
    world.node("a", 100, old=30)
    world.node("b", 100)
    world.node("c", 500, state="Offline")
    world.claim("next", 20)
    world.select("next", "a")
    answer = (await ask(world, "capacity", "-o", "json")).json
    assert [each["largestVolume"] // GIB for each in answer["pools"]] == [40, 90, 0]
    assert answer["pools"][0]["promises"] == [{"to": "default/next", "size": 20 * GIB}]
    sizes = {
        "total": 700,
        "used": 30,
        "promised": 20,
        "free": 150,
        "unavailable": 500,
        "largestVolume": 90,
    }
    assert answer["totals"] == [
        {"pool": "HDD", "nodes": 3, "nodesWithoutSize": 0}
        | {key: gib * GIB for key, gib in sizes.items()}
    ]
    for name, gib in (("fits", 40), ("over", 40.01)):
        world.claim(name, gib)
    assert (world.passing("fits"), world.passing("over")) == (["a", "b"], ["b"])


async def test_a_shared_pool_counts_once_in_the_totals():
    world = CsiWorld()
    world.add(csi.csi_class("san", csi.DRIVER, **{"topolvm.io/device-class": "san"}))
    world.publish("all", 300, "san", {"zone": "x"})
    totals = (await ask(world, "capacity", "-o", "json")).json["totals"]
    assert [(each["nodes"], each["free"] // GIB) for each in totals] == [(3, 300)] * 2


async def test_a_pod_that_is_over_the_model_s_limits_is_named_in_the_notes(world):
    run_on(world, "b", "huge", nodeSelector={"key": "v" * 70_000})
    notes = (await ask(world, "pending", "-o", "json")).json["notes"]
    assert "Counted only in part: 1 pod, such as default/huge" in notes[-1]
