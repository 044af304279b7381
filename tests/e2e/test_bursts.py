"""The stand-in provisioner refuses and counts overfills, and reports usage late."""

import asyncio
from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import decided, outcomes, placed
from tests.support.crowds import held_everywhere
from tests.support.gates import both_ways, with_newer_gates
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
EVEN, UNEVEN = [100] * 10, [25, 30, 59, 60, 100, 100, 130, 150, 200, 245]


def default_api_rate(config):
    config["clientConnection"].update(qps=50, burst=100)


def slow_api_rate(config):
    config["clientConnection"].update(qps=5, burst=1)


def claims_of(count, size, prefix="c", storage_class="hdd"):
    return [objects.claim(f"{prefix}{number}", size, storage_class) for number in range(count)]


async def selected(api):
    claims = await api.items(CLAIM)
    return sum(SELECTED_NODE in claim["metadata"].get("annotations", {}) for claim in claims)


async def settle(cluster, replicas, size):
    """Waits until every pod is bound or has no room left for it. Returns the bound ones' nodes."""
    pools = [node["HDD"] for node in cluster.storage.pools.values()]

    async def settled():
        results = await decided(cluster.api, replicas, timeout=120)
        nodes_with_room = sum(pool.fits(size) for pool in pools)
        waiting = [name for name, each in results.items() if not each.node]
        volumes = {name for pool in pools for name in pool.volumes}
        all_bound = len(volumes) == len(results) - len(waiting)
        if all_bound and all(replicas[name] > nodes_with_room for name in waiting):
            return {name: each.node for name, each in results.items() if each.node}
        return None

    nodes = await eventually(settled, "every pod that fits to be bound", 180)
    assert cluster.storage.overfills + cluster.storage.pinned == []
    await cluster.metric_reaches("extender_holds", 0)
    return nodes


async def sixty_claims_fill_ten_nodes(cluster, rate, pools, mirrored, killed, expected):
    for number, size in enumerate(pools):
        await cluster.storage.add_node(f"n{number}", HDD=size * GIB)
    await cluster.start(adjust=rate)
    await cluster.submit(claims_of(1, "1Ti", "warm-up"))
    await decided(cluster.api, ["warm-up0"])

    replicas = {f"c{number}": 1 + (number % 2 and number < 2 * mirrored) for number in range(60)}
    claims = [
        objects.claim(name, "30Gi", "mirrored" if count > 1 else "hdd")
        for name, count in replicas.items()
    ]
    submitting = asyncio.create_task(cluster.submit(claims))
    if killed:
        count = 0
        async for _, claim in cluster.api.watch(CLAIM):
            count += SELECTED_NODE in claim["metadata"].get("annotations", {})
            if count >= 5:
                break
        cluster.extender.kill()
        assert await selected(cluster.api) < 60
        await cluster.extender.launch()
    await submitting

    nodes = await settle(cluster, replicas, 30 * GIB)
    if expected:
        assert len(nodes) == expected


BURSTS = {
    "even pools": (EVEN, 0, False, 30),
    "uneven pools": (UNEVEN, 0, False, 33),
    "mixed replicas": (EVEN, 30, False, None),
    "killed midway": (EVEN, 0, True, 30),
    "all at once": (UNEVEN, 30, True, None),
}


@pytest.mark.parametrize("rate", [None, default_api_rate], ids=["shipped rate", "default rate"])
@pytest.mark.parametrize("burst", BURSTS)
async def test_60_claims_at_once_fill_ten_nodes(cluster, rate, burst):
    await sixty_claims_fill_ten_nodes(cluster, rate, *BURSTS[burst])


@with_newer_gates
@pytest.mark.parametrize("burst", ["uneven pools", "killed midway", "all at once"])
async def test_60_claims_fill_ten_nodes_though_nominations_go_first(cluster, burst):
    """Nominations and the writes to claims share kube-scheduler's rate limit."""
    await sixty_claims_fill_ten_nodes(cluster, default_api_rate, *BURSTS[burst])


@pytest.mark.slow
async def test_1000_claims_exactly_fill_ten_nodes(cluster):
    await cluster.add_nodes(10, 100)
    await cluster.start()
    await cluster.submit(claims_of(1000, "1Gi"))
    pools = [node["HDD"] for node in cluster.storage.pools.values()]
    await eventually(lambda: not any(pool.free for pool in pools), "full pools", 300)
    assert set(Counter((await cluster.bound(1000)).values()).values()) == {100}
    assert cluster.storage.overfills == []


async def test_four_pods_are_placed_before_any_node_reports(cluster):
    cluster.storage.report_delay = 3600
    await cluster.add_nodes(3, 20)
    await cluster.start()
    await cluster.submit(claims_of(4, "6Gi"))
    assert max(Counter((await cluster.bound(4)).values()).values()) <= 3
    assert cluster.storage.overfills == []


@both_ways
async def test_a_burst_spreads_before_any_node_reports(cluster):
    cluster.storage.report_delay = 3600
    for number in range(4):
        await cluster.storage.add_node(f"n{number}", HDD=(1000 - 10 * number) * GIB)
    await cluster.start()
    await cluster.submit(claims_of(80, "10Gi"))
    assert len(set((await cluster.bound(80)).values())) == 4


@both_ways
async def test_pods_with_two_claims_get_a_node_each(cluster):
    for number in range(4):
        await cluster.storage.add_node(f"n{number}", HDD=1700 * 10**9, SSD=560 * 10**9)
    await cluster.api.create(objects.storage_class("ssd", poolClass="SSD"))
    await cluster.create_all([*claims_of(3, "1T", "data"), *claims_of(3, "100G", "log", "ssd")])
    await cluster.start()
    await cluster.create_all(objects.pod(f"p{n}", f"data{n}", f"log{n}") for n in range(3))
    assert len(set((await cluster.bound(3)).values())) == 3
    assert cluster.storage.overfills == []


@both_ways
async def test_writes_that_land_after_their_pods_are_deleted_overfill_nothing(cluster):
    await cluster.add_nodes(2, 100)
    await cluster.start(adjust=slow_api_rate)
    deleting = await cluster.submit(claims_of(40, "2Gi", "doomed"))

    async def many_queued():
        return await cluster.metric("extender_holds") >= 20

    await eventually(many_queued)
    await cluster.api.delete("Pod")
    assert await selected(cluster.api) < len(deleting)
    await cluster.submit(claims_of(2, "70Gi", "rival"))
    await decided(cluster.api, ["rival0", "rival1"])
    await cluster.metric_reaches("extender_holds", 0)
    assert cluster.storage.overfills == []


@both_ways
async def test_a_restart_waits_for_the_writes_queued_behind_the_scheduler_s_rate(cluster):
    await cluster.add_nodes(1, 200)
    await cluster.start(adjust=slow_api_rate)
    names = await cluster.submit(claims_of(80, "2Gi"))

    async def all_filtered():
        return await selected(cluster.api) + await cluster.metric("extender_holds") >= len(names)

    await eventually(all_filtered)
    cluster.extender.kill()
    await cluster.extender.launch()
    assert await selected(cluster.api) < 75, "the queue must outlast the restart"
    await cluster.api.create(objects.claim("rival", "50Gi"))
    rival = objects.pod("rival", "rival")

    async def answer():
        reply = await cluster.post("filter", Pod=rival, NodeNames=["n0"])
        return None if " yet: " in reply["FailedAndUnresolvableNodes"].get("n0", "") else reply

    assert (await eventually(answer))["NodeNames"] == []
    await cluster.bound(80)
    assert cluster.storage.overfills == []


@both_ways
async def test_a_burst_keeps_its_preferred_node(cluster):
    await cluster.add_nodes(5, 100)
    await cluster.start()
    # Their holds cover the preferred node too, but they go elsewhere.
    others = {
        "matchExpressions": [
            {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": ["n0"]}
        ]
    }
    first = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n0"]}]
    }

    def preferring(term):
        wish = [{"weight": 100, "preference": term}]
        return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}

    wanted, _ = await asyncio.gather(
        cluster.submit(claims_of(10, "10Gi", "near"), affinity=preferring(first)),
        cluster.submit(claims_of(10, "30Gi", "far"), affinity=preferring(others)),
    )
    nodes = await cluster.bound(20)
    assert [nodes[name] for name in wanted] == ["n0"] * 10


@pytest.mark.parametrize("volume_node", ["n0", "n2"])
async def test_a_claim_matched_to_a_static_volume_ends_up_with_it(cluster, volume_node):
    api = cluster.api
    await cluster.add_nodes(3, 100)
    await api.create(
        objects.local_volume("static", GIB, [volume_node]),
        objects.available_volume("static", GIB),
    )
    await cluster.start()
    await cluster.submit(claims_of(1, "1Gi"))

    async def matched():
        return (await api.get("PersistentVolume", "static"))["spec"].get("claimRef")

    # kube-controller-manager, which does not run here, would complete the match.
    await eventually(matched)
    assert await cluster.metric("extender_holds") == 0
    assert not (await outcomes(api))["c0"].node
    complete = {
        "metadata": {"annotations": objects.BIND_COMPLETED},
        "spec": {"volumeName": "static"},
    }
    await api.patch(CLAIM, "c0", complete)
    assert await placed(api, "c0") == volume_node


async def test_replicas_that_are_never_placed_give_their_room_back_with_an_event(cluster):
    await cluster.add_nodes(3, 100)
    cluster.storage.working.clear()
    await cluster.start("--hold-timeout=2s")
    await cluster.submit([held_everywhere("pair0", "60Gi")])

    assert (await cluster.event("ReplicaHoldExpired"))["involvedObject"]["name"] == "pair0"
    await cluster.api.create(objects.claim("rival", "60Gi"))
    reply = await cluster.post(
        "filter", Pod=objects.pod("r", "rival"), NodeNames=["n0", "n1", "n2"]
    )
    assert len(reply["NodeNames"]) == 2
