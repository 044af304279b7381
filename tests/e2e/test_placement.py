import asyncio

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, clone_source, merged, snapshot_source
from extender.sandbox.outcomes import decided, outcome_of, placed
from extender.server.replies import FEWEST_TO_THIN
from tests.support.waiting import eventually


@pytest.mark.parametrize("percentage", [0, 100], ids=["as shipped", "every node"])
async def test_on_150_nodes_pods_follow_their_data_or_say_why_they_wait(cluster, percentage):
    api, storage = cluster.api, cluster.storage
    await cluster.add_nodes(149, 100)
    await storage.add_node("roomy", HDD=500 * GIB)
    await storage.add_volume("bound", GIB, ["n7"])
    await storage.add_volume("published", GIB, ["n20", "n140"], published="n140")
    await storage.add_volume("origin", GIB, ["n133"])
    await storage.add_volume("migrating", GIB, ["n9"], migrating=True)
    await storage.add_snapshot("ready", "origin")
    await storage.add_snapshot("unready", "origin", ready=False)
    await api.create(
        objects.claim("restore", "1Gi", dataSource=snapshot_source("ready")),
        objects.claim("early", "1Gi", dataSource=snapshot_source("unready")),
        objects.claim("clone", "1Gi", dataSource=clone_source("bound")),
        objects.claim("large", "200Gi"),
        objects.claim("oversized", "1Ti"),
        objects.claim("pair", "200Gi", "mirrored"),
    )
    nodes = {"bound": "n7", "published": "n140", "restore": "n133", "clone": "n7", "large": "roomy"}
    refused = f"{150 if percentage else 100} node(s) refused claim"
    reasons = {
        "migrating": f"{refused} migrating: its volume volume-migrating is migr",
        "early": f"{refused} early: its snapshot default/unready is not ready",
        "oversized": f"{refused} oversized: not enough free space in the HDD pool",
        "pair": "1 node(s) refused claim pair: it needs 2 replicas" if percentage else "claim pair",
    }
    await cluster.create_all(objects.pod(name, name) for name in [*nodes, *reasons])
    await cluster.start(adjust=lambda config: config.update(percentageOfNodesToScore=percentage))

    await cluster.bound(len(nodes))
    results = await decided(api, [*nodes, *reasons])
    assert {name: each.node for name, each in results.items() if each.node} == nodes
    for name, reason in reasons.items():
        assert reason in results[name].refusal


async def test_both_profiles_apply_the_rules_and_pass_other_pods(cluster):
    await cluster.add_nodes(5, 100)
    await cluster.storage.add_volume("data", GIB, ["n3"])
    await cluster.api.create(
        objects.node("diskless"),
        objects.pod("policy", "data", schedulerName="constraint-policy-scheduler"),
        objects.pod("plain", nodeSelector={"kubernetes.io/hostname": "diskless"}),
    )
    await cluster.start()
    assert await cluster.bound(2) == {"policy": "n3", "plain": "diskless"}


async def test_an_ephemeral_volume_finds_room(cluster):
    await cluster.add_nodes(5, 10)
    await cluster.storage.add_node("roomy", HDD=100 * GIB)
    await cluster.start()
    claim = objects.claim("job-scratch", "50Gi")
    volume = {"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim["spec"]}}}
    pod = await cluster.api.create(objects.pod("job", volumes=[volume]))
    # As kube-controller-manager, which does not run here, would.
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "job", "uid": pod["metadata"]["uid"]}
    owned = {"metadata": {"ownerReferences": [{**owner, "controller": True}]}}
    await cluster.api.create(merged(claim, owned))
    assert await placed(cluster.api, "job") == "roomy"


@pytest.mark.parametrize("apart", [False, True], ids=["no wishes", "preferred anti-affinity"])
async def test_the_emptier_pool_wins_but_not_over_the_pod_s_wishes(cluster, apart):
    for name, size in [("large", 1000), ("medium", 900), ("small", 800)]:
        await cluster.storage.add_node(name, HDD=size * GIB)
    await cluster.start()
    term = {
        "labelSelector": {"matchLabels": {"app": "db"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    preferred = [{"weight": 1, "podAffinityTerm": term}]
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    claims = [objects.claim(f"db-{number}", "1Gi") for number in range(3)]
    await cluster.submit(claims, labels={"app": "db"}, affinity=affinity if apart else None)
    nodes = sorted((await cluster.bound(3)).values())
    assert nodes == (["large", "medium", "small"] if apart else ["large"] * 3)


@pytest.mark.parametrize(
    ("verb", "expected"), [("", "tight"), ("prioritize", "roomy"), ("prioritize/relative", "roomy")]
)
async def test_a_pool_that_is_fuller_than_most_is_avoided(cluster, verb, expected):
    """Its relative score is the only one listed, and is negative."""
    await cluster.storage.add_node("tight", HDD=20 * GIB)
    for name in ("roomy-1", "roomy-2"):  # kube-scheduler's own scores go against so little CPU.
        await cluster.storage.add_node(name, objects.node(name, "50m"), HDD=1000 * GIB)
    await cluster.start(adjust=lambda config: config["extenders"][0].update(prioritizeVerb=verb))
    await cluster.submit([objects.claim("data", "10Gi")])
    assert (await placed(cluster.api, "data")).startswith(expected)


async def test_whole_node_objects_work_too(cluster):
    await cluster.add_nodes(5, 100)
    await cluster.storage.add_volume("data", GIB, ["n2", "n4"])
    await cluster.start(adjust=lambda config: config["extenders"][0].update(nodeCacheCapable=False))
    await cluster.api.create(objects.pod("data", "data"))
    assert await placed(cluster.api, "data") in ("n2", "n4")


async def test_a_pod_waits_while_the_extender_is_down(cluster):
    await cluster.add_nodes(5, 100)
    await cluster.storage.add_volume("data", GIB, ["n3"])
    await cluster.start()
    cluster.extender.kill()
    await cluster.api.create(objects.pod("data", "data"))

    async def error():
        return outcome_of(await cluster.api.get("Pod", "data")).error

    assert "connection refused" in await eventually(error)
    await cluster.extender.launch()
    assert await placed(cluster.api, "data") == "n3"


async def test_bind_can_be_repeated_but_not_redirected(cluster):
    await cluster.start(scheduler=False)

    async def bind(uid, node):
        call = {"PodName": "p", "PodNamespace": "default", "PodUID": uid, "Node": node}
        return (await cluster.post("bind", **call))["Error"]

    uid = (await cluster.api.create(objects.pod("p")))["metadata"]["uid"]
    assert "is stale" in await bind("another-uid", "a")
    assert await asyncio.gather(*(bind(uid, "a") for _ in range(5))) == [""] * 5
    assert await bind(uid, "a") == ""
    assert "already bound to a" in await bind(uid, "b")
    assert await placed(cluster.api, "p") == "a"

    await cluster.api.delete("Pod", "p")
    assert "not found" in await bind(uid, "a")
    await cluster.api.create(objects.pod("p"))
    assert "is stale" in await bind(uid, "a")
    assert "nodeName" not in (await cluster.api.get("Pod", "p"))["spec"]


async def test_scores_decide_on_a_cluster_large_enough_for_a_thinned_reply(cluster):
    await cluster.add_nodes(FEWEST_TO_THIN + 10, 100)
    await cluster.storage.add_node("tight", HDD=20 * GIB)
    await cluster.storage.add_node("roomy", HDD=1000 * GIB)
    await cluster.start(adjust=lambda config: config.update(percentageOfNodesToScore=100))
    await cluster.submit([objects.claim("data", "10Gi")])
    assert await placed(cluster.api, "data") == "roomy"


async def test_a_shortlist_narrows_the_choice_but_not_for_a_pod_with_wishes(cluster):
    await cluster.add_nodes(3, 100)
    # kube-scheduler's own scores would keep a pod off a node whose CPU it fills.
    await cluster.storage.add_node("roomy", objects.node("roomy", "20m"), HDD=1000 * GIB)
    await cluster.start("--shortlist=1", adjust=lambda c: c["extenders"][0].pop("prioritizeVerb"))
    await cluster.submit([objects.claim("plain", "10Gi")])
    assert await placed(cluster.api, "plain") == "roomy"

    term = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1"]}
    wish = [{"weight": 100, "preference": {"matchExpressions": [term]}}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}}
    await cluster.submit([objects.claim("wishful", "10Gi")], affinity=affinity)
    assert await placed(cluster.api, "wishful") == "n1"
