"""Claims as users really have them. HwameiStor's drivers are the stand-in."""

import shlex

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.outcomes import decided, placed
from tests.support.doctor import failures, findings
from tests.support.kubectl import kubectl
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"


def on(node, claim):
    return merged(claim, {"metadata": {"annotations": {SELECTED_NODE: node}}})


async def refusal(cluster, name):
    return (await decided(cluster.api, [name]))[name].refusal


async def add_disks(cluster, nodes, count):
    for name in await cluster.add_nodes(nodes, 100):
        await cluster.storage.add_disk_node(name, HDD=[10 * GIB] * count)


async def test_six_pods_on_four_disks_get_a_disk_each_or_wait(cluster):
    await add_disks(cluster, 1, 4)
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{n}", "5Gi", "raw") for n in range(6)])
    await cluster.bound(4)
    assert sum(bool(each.node) for each in (await decided(cluster.api, names)).values()) == 4
    assert sorted(cluster.storage.disks["n0"]["HDD"].taken.values()) == [0, 1, 2, 3]


async def test_pods_with_three_raw_claims_get_three_disks_each(cluster):
    await add_disks(cluster, 2, 4)
    await cluster.start()
    claims = {f"p{n}": [f"p{n}-{at}" for at in range(3)] for n in range(3)}
    await cluster.create_all(
        objects.claim(name, "5Gi", "raw") for names in claims.values() for name in names
    )
    await cluster.create_all(objects.pod(pod, *names) for pod, names in claims.items())
    assert sorted((await cluster.bound(2)).values()) == ["n0", "n1"]
    await decided(cluster.api, claims)
    taken = [sorted(node["HDD"].taken.values()) for node in cluster.storage.disks.values()]
    assert taken == [[0, 1, 2]] * 2


async def test_a_restore_must_ask_for_the_rounded_size(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("data", 10**10, ["n0"])
    await cluster.storage.add_snapshot("nightly", "data")
    await cluster.start()
    source = objects.snapshot_source("nightly")
    sizes = {"short": "10G", "enough": "9540Mi"}
    await cluster.submit([objects.claim(n, size, dataSource=source) for n, size in sizes.items()])
    assert "at least 9540Mi" in await refusal(cluster, "short")
    assert (await placed(cluster.api, "enough"), cluster.storage.pinned) == ("n0", [])


async def test_a_retained_volume_is_used_again_and_only_once(cluster):
    api = cluster.api
    await cluster.storage.add_node("a", HDD=100 * GIB)
    await cluster.storage.add_node("b", HDD=50 * GIB)
    cluster.storage.pools["a"]["HDD"].put("kept", 80 * GIB)
    await cluster.storage.report("a")
    await api.create(
        objects.local_volume("kept", 80 * GIB, ["a"]), objects.available_volume("kept", 80 * GIB)
    )
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{n}", "80Gi") for n in range(3)])

    async def matched():
        return (await api.get("PersistentVolume", "kept"))["spec"].get("claimRef")

    # kube-controller-manager, which does not run here, would complete the match.
    winner = (await eventually(matched))["name"]
    bound = {"metadata": {"annotations": objects.BIND_COMPLETED}, "spec": {"volumeName": "kept"}}
    await api.patch(CLAIM, winner, bound)
    results = await decided(api, names)
    assert (results.pop(winner).node, cluster.storage.overfills) == ("a", [])
    assert ["not enough free space" in each.refusal for each in results.values()] == [True] * 2


async def test_an_import_and_its_helper_are_one_volume(cluster, run):
    api = cluster.api
    await cluster.add_nodes(1, 100)
    await cluster.start()
    source = {"apiGroup": "cdi.kubevirt.io", "kind": "VolumeImportSource", "name": "image"}
    await cluster.submit([objects.claim("disk", "60Gi", dataSourceRef=source)])

    async def selected():
        return (await cluster.annotations())["disk"].get(SELECTED_NODE)

    node, uid = await eventually(selected), (await api.get(CLAIM, "disk"))["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": CLAIM, "name": "disk", "uid": uid, "controller": True}
    helper = merged(objects.claim("helper", "60Gi"), {"metadata": {"ownerReferences": [owner]}})
    await cluster.submit([on(node, helper)])
    await placed(api, "helper")
    await cluster.storage.report(node)

    (pool,) = orjson.loads((await run("capacity", "-o", "json")).stdout)["pools"]
    assert (pool["free"], await failures(run)) == (40 * GIB, [])
    await cluster.submit([objects.claim("rest", "40Gi")])
    assert await placed(api, "rest") == node


async def test_an_expansion_takes_its_room_before_the_node_reports_it(cluster):
    await cluster.add_nodes(1, 100)
    volume = await cluster.storage.add_volume("data", 10 * GIB, ["n0"])
    await cluster.api.patch("LocalVolume", volume, {"spec": {"requiredCapacityBytes": 70 * GIB}})
    await cluster.start()
    await cluster.submit([objects.claim("over", "31Gi")])
    assert "not enough free space" in await refusal(cluster, "over")
    await cluster.submit([objects.claim("rest", "30Gi")])
    assert await placed(cluster.api, "rest") == "n0"


async def test_headroom_keeps_a_claim_out_and_pending_names_it(cluster, run):
    await cluster.add_nodes(1, 100)
    await cluster.start("--headroom=10%")
    await cluster.submit([objects.claim("over", "95Gi")])
    assert "the headroom of 10%" in await refusal(cluster, "over")
    groups = orjson.loads((await run("pending", "--headroom=10%", "-o", "json")).stdout)["groups"]
    assert [(each["cause"], each["pods"]) for each in groups] == [("headroom", ["default/over"])]
    await cluster.submit([objects.claim("fits", "85Gi")])
    assert await placed(cluster.api, "fits") == "n0"


async def test_a_volume_stuck_in_creating_gives_up_its_room_and_doctor_names_it(cluster, run):
    api, storage = cluster.api, cluster.storage
    await cluster.add_nodes(2, 100)
    await storage.add_volume("data", GIB, ["n0", "n1"], group="g")
    await storage.add_volume("filler", 90 * GIB, ["n1"])
    await api.create(
        objects.pod("elsewhere", "data", "log", schedulerName="another"),
        on("n0", objects.claim("log", "60Gi")),
    )
    await eventually(lambda: storage.pinned)
    await api.delete(CLAIM, "log")
    await cluster.start("--hold-timeout=2s")
    await cluster.submit([objects.claim("rival", "60Gi")])
    assert await placed(api, "rival") == "n0"

    volume = (await cluster.event("PromiseEnded"))["involvedObject"]["name"]
    (finding,) = [each for each in await findings(run) if volume in each["message"]]
    kubectl(cluster.plane, *shlex.split(finding["fix"])[1:])
    assert (await api.get("LocalVolume", volume))["spec"]["delete"] is True
    assert [each for each in await findings(run) if volume in each["message"]] == []


async def test_a_dataset_s_first_pod_goes_where_there_is_room_for_it(cluster):
    await cluster.storage.add_node("small", objects.node("small", "999"), HDD=10 * GIB)
    await cluster.storage.add_node("large", HDD=100 * GIB)
    await cluster.api.create(*objects.dataset("images", 50 * GIB))
    await cluster.start()
    await cluster.api.create(objects.pod("training", "images", cpu="8"))
    assert await placed(cluster.api, "training") == "large"


async def test_a_new_claim_beside_one_with_no_class_is_told_what_to_change(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.api.create(
        objects.persistent_volume("share", GIB, "", "nfs.csi.k8s.io"),
        objects.bound_claim("share", GIB, "share", ""),
        objects.claim("data", "1Gi"),
    )
    await cluster.start()
    await cluster.api.create(objects.pod("both", "share", "data"))
    assert 'claim share, whose storageClassName is ""' in await refusal(cluster, "both")

    await cluster.api.delete("Pod", "both")
    await cluster.api.create(objects.pod("once", "data"))
    await placed(cluster.api, "once")
    await cluster.api.create(objects.pod("both", "share", "data"))
    assert (await placed(cluster.api, "both"), cluster.storage.pinned) == ("n0", [])


async def test_30_claims_from_a_backup_are_placed_once_doctor_s_remedy_is_followed(cluster, run):
    await cluster.add_nodes(3, 100)
    await cluster.start()
    await cluster.submit([on("old-node", objects.claim(f"c{n}", "1Gi")) for n in range(30)])

    async def all_refused():
        return all(pod["status"].get("conditions") for pod in await cluster.api.items("Pod"))

    await eventually(all_refused)
    assert "old-node, which is missing" in (await run("explain", "c0")).stdout
    found = await failures(run)
    assert len(found) == 30
    await run("-c", "\n".join(each["fix"] for each in found), command=["sh"])
    await cluster.bound(30, timeout=60)


@pytest.mark.parametrize("storage_class", ["hdd", "mirrored"])
async def test_a_small_stateful_set_spreads_as_it_would_without_claims(cluster, storage_class):
    for name, gib in {"a": 100, "b": 95, "c": 95}.items():
        await cluster.storage.add_node(name, objects.zoned_node(name, "one"), HDD=gib * GIB)
    labels = {"app": "db"}
    template = {"metadata": {"labels": labels}, "spec": objects.pod("db")["spec"]}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    uid = (await cluster.api.create(objects.new("StatefulSet", "db", spec=spec)))["metadata"]["uid"]
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": uid}
    owned = {"metadata": {"ownerReferences": [{**owner, "controller": True}]}}
    await cluster.start()
    for name in ("db-0", "db-1", "db-2"):
        await cluster.api.create(
            objects.claim(name, "1Gi", storage_class),
            merged(objects.pod(name, name, labels=labels), owned),
        )
        await placed(cluster.api, name)
    assert sorted((await cluster.bound(3)).values()) == ["a", "b", "c"]


async def test_a_much_emptier_pool_outweighs_a_little_more_free_cpu(cluster):
    await cluster.storage.add_node("busy", objects.node("busy", "10"), HDD=100 * GIB)
    await cluster.storage.add_node("idle", objects.node("idle", "10"), HDD=40 * GIB)
    await cluster.api.create(objects.pod("load", cpu="3", nodeName="busy"))
    await cluster.start()
    await cluster.submit([objects.claim("small", "1Gi")])
    assert await placed(cluster.api, "small") == "busy"
