"""Clusters so large that kube-scheduler offers a sample."""

from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import decided, placed
from tests.support.waiting import eventually

SAMPLED = 'extender_nominations_total{cause="sample"}'
AHEAD = 'extender_nominations_total{cause="ahead"}'


async def large(cluster, count=600, with_room=(), gib=100):
    """Only the nodes that are named have storage, and those have one CPU."""
    await cluster.create_all(objects.node(f"n{number}") for number in range(count - len(with_room)))
    for name in with_room:
        await cluster.storage.add_node(name, objects.node(name, "1"), HDD=gib * GIB)


async def occupy(cluster, nodes, **spec):
    await cluster.create_all(objects.pod(f"on-{n}", cpu="1", nodeName=n, **spec) for n in nodes)


async def nominated(cluster):
    """Each pod that is nominated for a node that it is not on."""
    pods = await cluster.api.items("Pod")
    return {
        pod["metadata"]["name"]: node
        for pod in pods
        if (node := pod["status"].get("nominatedNodeName"))
        not in (None, pod["spec"].get("nodeName"))
    }


async def none_nominated(cluster):
    async def none():
        return not await nominated(cluster)

    await eventually(none, "every nomination to end")


@pytest.mark.slow
async def test_on_2000_nodes_every_pod_that_fits_the_few_with_room_is_placed(cluster):
    roomy = [f"roomy{number}" for number in range(5)]
    await large(cluster, 2000, roomy)
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{number}", "30Gi") for number in range(25)])
    assert Counter((await cluster.bound(15)).values()) == dict.fromkeys(roomy, 3)
    assert sum(bool(each.node) for each in (await decided(cluster.api, names)).values()) == 15
    await none_nominated(cluster)
    assert cluster.storage.overfills == []

    await cluster.storage.add_node("late", HDD=100 * GIB)
    assert Counter((await cluster.bound(18)).values())["late"] == 3
    assert cluster.storage.overfills == []


async def test_pinned_pods_are_nominated_before_they_are_tried(cluster):
    homes = [f"home{number}" for number in range(10)]
    await large(cluster, with_room=homes)
    for home in homes:
        await cluster.storage.add_volume(home, GIB, [home])
    await cluster.start(scheduler=False)
    await cluster.create_all(objects.pod(home, home) for home in homes)
    await cluster.api.create(
        objects.pod("plain"),
        objects.pod("theirs", "home0", schedulerName="volcano"),
        objects.pod("gated", "home1", schedulingGates=[{"name": "example.com/gate"}]),
    )
    await cluster.metric_reaches(AHEAD, 10)
    assert await nominated(cluster) == {home: home for home in homes}
    cluster.start_scheduler()
    assert (await cluster.bound(11)).items() > {home: home for home in homes}.items()
    assert await cluster.metric("extender_refusals_total") == 0


@pytest.mark.parametrize("policy", ["PreemptLowerPriority", "Never"])
async def test_it_passes_over_busy_nodes_and_returns_to_one_that_is_freed(cluster, policy):
    api, busy = cluster.api, [f"busy{number}" for number in range(6)]
    await large(cluster, with_room=[*busy, "tainted"])
    await cluster.storage.add_node("small", objects.node("small", "1"), HDD=10 * GIB)
    await api.patch("Node", "tainted", {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}})
    await occupy(cluster, busy)
    await api.create(objects.new("PriorityClass", policy.lower(), value=0, preemptionPolicy=policy))
    await cluster.start()
    wishes = {"cpu": "1", "priorityClassName": policy.lower()}

    await cluster.submit([objects.claim("first", "1Gi")], **wishes)
    assert await placed(api, "first") == "small"
    before = await cluster.metric("extender_nominations_total")
    await cluster.submit([objects.claim("second", "20Gi")], **wishes)
    await decided(api, ["second"])
    await none_nominated(cluster)
    assert await cluster.metric("extender_nominations_total") == before

    await api.delete("Pod", "on-busy3")
    assert await placed(api, "second", timeout=30) == "busy3"
    await none_nominated(cluster)


async def test_with_a_shortlist_of_one_a_queue_fills_the_pools_exactly(cluster):
    busy, free = ([f"{kind}{number}" for number in range(40)] for kind in ("busy", "free"))
    await large(cluster, 440, busy, gib=1000)  # Our best nodes, which kube-scheduler rejects.
    await occupy(cluster, busy)
    for name in free:
        await cluster.storage.add_node(name, HDD=30 * GIB)
    names = await cluster.submit([objects.claim(f"c{number}", "10Gi") for number in range(130)])
    await cluster.start("--shortlist=1", "--startup-quiet=0")
    assert Counter((await cluster.bound(160)).values()) == Counter([*busy, *free * 3])
    assert sum(bool(each.node) for each in (await decided(cluster.api, names)).values()) == 120
    await none_nominated(cluster)
    assert cluster.storage.overfills == []


async def test_nobody_is_evicted_while_a_node_outside_the_sample_has_room(cluster):
    busy = [f"busy{number}" for number in range(6)]
    await large(cluster, with_room=busy)
    await cluster.storage.add_node("small", objects.node("small", "1"), HDD=10 * GIB)
    await occupy(cluster, busy)
    await cluster.start()
    await cluster.submit([objects.claim("p", "1Gi")], cpu="1", priorityClassName="urgent")
    assert await placed(cluster.api, "p") == "small"
    assert len(await cluster.api.items("Pod")) == len(busy) + 1


async def test_a_preemptor_finds_the_one_victim_and_keeps_its_nomination(cluster):
    api, guarded = cluster.api, [f"guarded{number}" for number in range(3)]
    await large(cluster, with_room=guarded, gib=50)
    await cluster.storage.add_node("weak", objects.node("weak", "1"), HDD=100 * GIB)
    await occupy(cluster, guarded, priorityClassName="urgent")
    await occupy(cluster, ["weak"], terminationGracePeriodSeconds=3600)
    await cluster.start()
    await cluster.submit([objects.claim("p", "1Gi")], cpu="1", priorityClassName="urgent")

    async def evicted():
        return (await api.get("Pod", "on-weak"))["metadata"].get("deletionTimestamp")

    await eventually(evicted, "the victim's eviction")
    made = await cluster.metric("extender_nominations_total")
    for attempt in range(3):
        calls = await cluster.metric('extender_verb_seconds_count{verb="filter"}')
        await api.patch("Pod", "p", {"metadata": {"labels": {"attempt": str(attempt)}}})

        async def retried(calls=calls):
            return await cluster.metric('extender_verb_seconds_count{verb="filter"}') > calls

        await eventually(retried, "another attempt")
    assert await nominated(cluster) == {"p": "weak"}
    assert await cluster.metric("extender_nominations_total") == made
    await api.delete("Pod", "on-weak")
    assert await placed(api, "p") == "weak"


async def test_replicated_claims_come_back_to_the_nodes_that_were_chosen(cluster):
    await cluster.add_nodes(400, 100)
    await cluster.start()
    await cluster.submit([objects.claim(f"c{number}", "60Gi", "mirrored") for number in range(8)])
    await cluster.bound(8)
    assert (cluster.storage.overfills, cluster.storage.pinned) == ([], [])
    assert 0 < await cluster.metric(SAMPLED) <= 16


async def test_a_provider_s_one_node_is_found(cluster, server):
    await large(cluster)
    server.costs["latency"] = {"n417": 1}
    await cluster.start(f"--provider=latency={server.address}")
    rules = {"rules": "[{name: latency}]"}
    await cluster.create_all(objects.pod(f"p{number}", annotations=rules) for number in range(3))
    assert set((await cluster.bound(3)).values()) == {"n417"}
