"""Beyond the sample, a pod is placed as well as if kube-scheduler had looked at every node."""

from collections import Counter

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, merged
from extender.sandbox.outcomes import decided, placed
from tests.support.marks import slow
from tests.support.quality import POOL, SOFT_TAINT, RandomCluster
from tests.support.waiting import eventually
from tests.support.wishes import HOSTNAME, TAINT, avoiding, spread_over

NOMINATIONS = "extender_nominations_total"


async def diskless(cluster, count):
    await cluster.create_all(objects.node(f"n{number}") for number in range(count))


def member(name, app, **spec):
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": app, "uid": app}
    pod = objects.pod(name, name, labels={"app": app}, **spec)
    return merged(pod, {"metadata": {"ownerReferences": [owner | {"controller": True}]}})


@pytest.mark.parametrize("seed", [1, *slow(2)])
async def test_the_shipped_sample_places_pods_as_well_as_a_look_at_every_node(cluster, seed):
    """The same pods on the same cluster, twice. No kind of wish may be met less often.

    Pools may be up to 15% smaller, since a node that is about as good is worth no nomination.
    """
    scenario, marks = RandomCluster(seed), []
    cluster.storage.working.clear()
    await scenario.create(cluster)
    for sample in ({"percentageOfNodesToScore": 100}, {}):
        await cluster.start(adjust=lambda config, sample=sample: config.update(sample))
        marks.append(await scenario.marks(cluster))
        assert bool(await cluster.metric(NOMINATIONS)) or sample
        await cluster.stop_and_delete_pods()
    every_node, shipped = marks
    assert shipped.pop(POOL) >= 0.85 * every_node.pop(POOL)
    assert {kind: mark for kind, mark in shipped.items() if mark < every_node[kind]} == {}


async def test_members_spread_though_one_of_the_few_storage_nodes_is_the_largest(cluster):
    api = cluster.api
    await diskless(cluster, 300)
    for number in range(6):
        await cluster.storage.add_node(f"s{number}", HDD=(1000 if number else 1200) * GIB)
    await cluster.start()
    sets = {
        "plain": {},
        "apart": {"affinity": avoiding("apart", HOSTNAME)},
        "spread": {"topologySpreadConstraints": spread_over("spread", HOSTNAME)},
        "tainted": {},
    }
    for app, spec in sets.items():
        if app == "tainted":
            await api.patch("Node", "s0", {"spec": {"taints": [SOFT_TAINT]}})
        template = {"metadata": {"labels": {"app": app}}, "spec": objects.pod(app)["spec"]}
        selector = {"matchLabels": {"app": app}}
        await api.create(
            objects.new("StatefulSet", app, spec={"selector": selector, "template": template})
        )
        names = [f"{app}-{number}" for number in range(3)]
        await cluster.create_all(objects.claim(name, "1Gi") for name in names)
        await cluster.create_all(member(name, app, **spec) for name in names)
        nodes = {await placed(api, name) for name in names}
        assert (app, len(nodes), app == "tainted" and "s0" in nodes) == (app, 3, False)


async def test_every_pod_that_requests_its_peer_s_node_gets_it(cluster):
    await diskless(cluster, 400)
    await cluster.api.create(objects.pod("peer", labels={"app": "peer"}, nodeName="n217"))
    await cluster.start()
    near = {"rules": "[{name: topology-distance, request: node}]", "peers": "app=peer"}
    await cluster.create_all(objects.pod(f"p{number}", annotations=near) for number in range(40))
    assert Counter((await cluster.bound(41)).values()) == {"n217": 41}


async def test_pods_that_fit_nowhere_are_not_written_to_and_keep_no_room(cluster):
    """Twelve storage nodes have no CPU left, one is tainted, and one has lost its Node."""
    api = cluster.api
    await diskless(cluster, 288)
    for name in [*(f"s{number}" for number in range(12)), "tainted", "deleted"]:
        await cluster.storage.add_node(name, objects.node(name, "1"), HDD=100 * GIB)
    await cluster.create_all(objects.pod(f"on-{n}", cpu="1", nodeName=f"s{n}") for n in range(12))
    await api.patch("Node", "tainted", {"spec": {"taints": [TAINT]}})
    await api.delete("Node", "deleted")
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{n}", "60Gi") for n in range(60)], cpu="1")
    assert not any(each.node for each in (await decided(api, names)).values())

    await cluster.submit([objects.claim("tolerant", "90Gi")], cpu="1", tolerations=[TAINT])
    assert await placed(api, "tolerant") == "tainted"
    assert await cluster.metric(NOMINATIONS) <= 1
    assert await cluster.metric("extender_wakeups_total") <= 1


async def test_a_new_leader_evicts_nobody_for_its_predecessor_s_nominations(cluster):
    """Each pod's nominated node fills up while the extender is down. Its mirror's node is idle."""
    api, names = cluster.api, [f"db{number}" for number in range(12)]
    await diskless(cluster, 280)
    for name in names:
        nodes = [f"{name}-a", f"{name}-b"]
        for node in nodes:
            await cluster.storage.add_node(node, objects.node(node, "1"), HDD=10 * GIB)
        await cluster.storage.add_volume(name, GIB, nodes)
    await cluster.start(scheduler=False)
    await cluster.create_all(objects.pod(n, n, cpu="1", priorityClassName="urgent") for n in names)
    await cluster.metric_reaches(NOMINATIONS, 12)
    cluster.extender.kill()
    taken = [pod["status"]["nominatedNodeName"] for pod in await api.items("Pod")]
    await cluster.create_all(objects.pod(f"on-{node}", cpu="1", nodeName=node) for node in taken)
    await cluster.extender.launch()
    cluster.start_scheduler()

    async def all_bound():
        pods = await api.items("Pod")
        return all(pod["spec"].get("nodeName") for pod in pods) and pods

    assert len(await eventually(all_bound, "every pod to be bound", 120)) == 24


async def test_the_only_room_outside_the_sample_goes_to_the_higher_priority(cluster):
    api = cluster.api
    await diskless(cluster, 400)
    await cluster.start()
    for round_ in range(4):
        high, low, node = (f"{name}{round_}" for name in ("high", "low", "room"))
        await cluster.storage.add_node(node, HDD=100 * GIB)
        await cluster.create_all(objects.claim(name, "60Gi") for name in (high, low))
        await api.create(objects.pod(high, high, priorityClassName="urgent"), objects.pod(low, low))
        assert await placed(api, high) == node
        await api.delete("Pod", low)
