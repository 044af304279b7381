"""Replicas go where we chose. The stand-in driver, like most, sees every pool as empty."""

import asyncio
from collections import Counter

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.outcomes import decided, placed
from extender.sandbox.pools import Pool
from tests.support import crowds
from tests.support.doctor import failures, report
from tests.support.kubectl import denied
from tests.support.waiting import eventually
from tests.support.wishes import TAINT, ZONE, never_beside, preferring, requiring

AFFINITY = "hwameistor.io/affinity-annotations"
CHOSEN = "scheduling.extender/replica-nodes"


def pairs(count, size):
    return crowds.claims("c", count, size, "mirrored")


async def add_nearly_full_node(cluster):
    """The largest, so the driver would pick it for every replica."""
    await cluster.storage.add_node("full", HDD=Pool(1000 * GIB, {"old": 999 * GIB}))


async def replicas(cluster):
    """By claim, the nodes of the volumes that the stand-in made."""
    specs = [volume["spec"] for volume in await cluster.api.items("LocalVolume")]
    return {
        spec["pvcName"]: {each["hostname"] for each in spec["config"]["replicas"]}
        for spec in specs
        if "pvcName" in spec
    }


async def all_selected(cluster, timeout=60):
    async def annotations():
        found = await cluster.annotations()
        return all(SELECTED_NODE in each for each in found.values()) and found

    return await eventually(annotations, "every claim to have its nodes", timeout)


async def put_back(cluster):
    async def annotations():
        found = await cluster.annotations()
        ours = [key for each in found.values() for key in each if "scheduling.extender" in key]
        return not ours and found

    return await eventually(annotations, "the real affinity to be put back")


def nothing_failed(cluster):
    return cluster.storage.overfills + cluster.storage.pinned == []


async def test_20_claims_get_their_nodes_before_any_is_provisioned(cluster):
    await cluster.add_nodes(4, 100)
    await add_nearly_full_node(cluster)
    cluster.storage.working.clear()
    await cluster.start()
    await cluster.submit(pairs(20, "10Gi"))
    chosen = {
        claim: set(each[CHOSEN].split(",")) for claim, each in (await all_selected(cluster)).items()
    }
    assert await cluster.api.items("LocalVolume") == []
    assert Counter(node for each in chosen.values() for node in each) == {
        f"n{number}": 10 for number in range(4)
    }

    cluster.storage.working.set()
    await cluster.bound(20)
    assert (await replicas(cluster), nothing_failed(cluster)) == (chosen, True)
    assert not any(AFFINITY in each for each in (await put_back(cluster)).values())


async def test_a_restart_keeps_the_promise_and_puts_the_real_affinity_back(cluster):
    await cluster.add_nodes(3, 100)
    await add_nearly_full_node(cluster)
    cluster.storage.working.clear()
    await cluster.start()
    affinity = requiring("kubernetes.io/hostname", "NotIn", "n2")
    await cluster.submit(pairs(1, "60Gi"), affinity=affinity)
    await all_selected(cluster)
    cluster.extender.kill()
    await cluster.extender.launch()
    rivals = await cluster.submit([objects.claim(f"rival{n}", "60Gi") for n in range(2)])

    async def a_rival_has_its_node():
        return sum(SELECTED_NODE in each for each in (await cluster.annotations()).values()) > 1

    await eventually(a_rival_has_its_node)

    cluster.extender.kill()
    await cluster.api.delete("Pod", "c0")
    cluster.storage.working.set()
    await eventually(lambda: cluster.storage.pools["n1"]["HDD"].volumes)
    await cluster.extender.launch()
    assert orjson.loads((await put_back(cluster))["c0"][AFFINITY]) == affinity
    assert sorted(each.node for each in (await decided(cluster.api, rivals)).values()) == ["", "n2"]
    assert ((await replicas(cluster))["c0"], nothing_failed(cluster)) == ({"n0", "n1"}, True)


async def test_peers_are_within_the_pod_s_rules_and_in_another_zone(cluster):
    for name, zone, gib in [
        ("a1", "a", 100),
        ("a2", "a", 900),
        ("b1", "b", 50),
        ("b-tainted", "b", 900),
        ("c1", "c", 900),
    ]:
        taints = {"spec": {"taints": [TAINT] if "tainted" in name else []}}
        await cluster.storage.add_node(
            name, merged(objects.zoned_node(name, zone), taints), HDD=gib * GIB
        )
    await cluster.start()
    wishes = merged(requiring(ZONE, "In", "a", "b"), preferring("a1"))
    await cluster.submit(pairs(1, "10Gi"), affinity=wishes)
    assert await placed(cluster.api, "c0") == "a1"
    assert await replicas(cluster) == {"c0": {"a1", "b1"}}


@pytest.mark.parametrize(
    "classes", [("mirrored", "mirrored"), ("hdd", "mirrored"), ("mirrored", "hdd")], ids="+".join
)
async def test_a_pod_s_two_claims_end_up_with_it(cluster, classes):
    await cluster.add_nodes(4, 100)
    await add_nearly_full_node(cluster)
    await cluster.start()
    names = [f"p{number}" for number in range(5)]
    await cluster.create_all(
        objects.claim(f"{name}-{at}", "10Gi", each)
        for name in names
        for at, each in enumerate(classes)
    )
    await cluster.create_all(objects.pod(name, f"{name}-0", f"{name}-1") for name in names)
    nodes, made = await cluster.bound(5), await replicas(cluster)
    for name in names:
        fewer, more = sorted((made[f"{name}-0"], made[f"{name}-1"]), key=len)
        assert nodes[name] in fewer <= more
    assert nothing_failed(cluster)


async def test_a_one_replica_claim_that_joins_a_pair_takes_its_pod_to_the_first_node(cluster):
    await cluster.storage.add_node("first", HDD=30 * GIB)
    await cluster.storage.add_node("second", HDD=900 * GIB)
    await cluster.storage.add_volume("data", GIB, ["first", "second"], group="g")
    await cluster.start()
    await cluster.api.create(objects.claim("log", "10Gi"), objects.pod("p", "data", "log"))
    assert await placed(cluster.api, "p") == "first"
    assert (await replicas(cluster), nothing_failed(cluster)) == ({"log": {"first"}}, True)


async def test_a_replicated_claim_waits_while_a_node_of_its_group_is_tainted(cluster):
    await cluster.add_nodes(3, 100)
    await cluster.storage.add_volume("data", GIB, ["n0", "n1"], group="g")
    await cluster.api.patch("Node", "n1", {"spec": {"taints": [TAINT]}})
    await cluster.start()
    await cluster.api.create(*pairs(1, "1Gi"), objects.pod("p", "data", "c0"))
    assert "LocalVolumeGroup g" in (await decided(cluster.api, ["p"]))["p"].refusal
    await cluster.api.patch("Node", "n1", {"spec": {"taints": None}})
    await placed(cluster.api, "p")
    assert (await replicas(cluster), nothing_failed(cluster)) == ({"c0": {"n0", "n1"}}, True)


async def test_pods_that_share_a_detached_pair_land_on_one_node(cluster):
    await cluster.add_nodes(3, 100)
    claims = [f"data{number}" for number in range(6)]
    for claim in claims:
        await cluster.storage.add_volume(claim, GIB, ["n0", "n1"])
    await cluster.start()
    await asyncio.gather(
        *(
            cluster.api.create(*(objects.pod(f"{c}-{n}", c, cpu="2") for n in range(3)))
            for c in claims
        )
    )
    nodes = await cluster.bound(18)
    assert [len({nodes[f"{c}-{n}"] for n in range(3)}) for c in claims] == [1] * 6


async def test_pods_that_share_a_new_pair_land_on_one_node(cluster):
    await cluster.add_nodes(4, 100)
    await cluster.start()
    await cluster.create_all(pairs(1, "10Gi"))
    await cluster.create_all(objects.pod(f"p{n}", "c0", cpu="2") for n in range(4))
    assert len(set((await cluster.bound(4)).values())) == 1
    assert nothing_failed(cluster)


async def test_without_the_permission_to_steer_the_pod_and_doctor_say_so(cluster, run):
    await cluster.add_nodes(2, 100)
    await cluster.start()  # It would not become ready without the permission.
    with denied(cluster.plane, "patch", ["persistentvolumeclaims"], "volume-scheduler"):
        (finding,) = await failures(run)
        assert "may not patch persistentvolumeclaims" in finding["message"]
        assert "replicas" in finding["message"]
        await cluster.submit(pairs(1, "1Gi"))

        async def told():
            return "cannot patch" in str((await cluster.api.get("Pod", "c0"))["status"])

        await eventually(told, "the pod to say that the write failed")
    await placed(cluster.api, "c0")


async def test_each_mirror_is_where_its_member_could_run(cluster, run):
    """Three zones have two nodes, and a fourth has one, which is the largest."""
    zones = {f"{zone}{number}": zone for zone in "abc" for number in (1, 2)} | {"d1": "d"}
    for name, zone in zones.items():
        gib = 900 if zone == "d" else 100
        await cluster.storage.add_node(name, objects.zoned_node(name, zone), HDD=gib * GIB)
    await cluster.start()
    member = {"labels": {"app": "db"}, "affinity": never_beside("db", ZONE)}
    await cluster.submit(pairs(3, "10Gi"), **member)
    await cluster.bound(3)
    chosen = sorted(map(sorted, (await replicas(cluster)).values()))
    assert chosen == [["a1", "a2"], ["b1", "b2"], ["c1", "c2"]]
    assert (await report(run))["mirrors"]["findings"] == []

    await cluster.submit([objects.claim("last", "10Gi", "mirrored")], **member)
    assert await placed(cluster.api, "last") == "d1"
    (finding,) = (await report(run))["mirrors"]["findings"]
    assert "pod default/last could not fail over from d1" in finding["message"]
    assert "anti-affinity" in finding["message"]
