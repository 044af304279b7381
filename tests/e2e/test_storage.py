"""Thin volumes, raw disks, replicas and migrations. HwameiStor's agents are stand-ins."""

import shlex

import orjson

from extender.sandbox import objects
from extender.sandbox.objects import GIB, MIGRATE_STATE, merged
from extender.sandbox.outcomes import decided, outcomes, placed
from extender.sandbox.pools import Pool
from tests.support.doctor import report
from tests.support.kubectl import kubectl
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
TOLERATIONS = "hwameistor.io/tolerations-annotations"
TAINT = {"key": "role", "value": "db", "effect": "NoSchedule"}


async def annotation(api, claim, key):
    async def value():
        return (await api.get(CLAIM, claim))["metadata"].get("annotations", {}).get(key)

    return await eventually(value, f"{key} on claim {claim}")


async def test_a_burst_of_thin_claims_fills_thin_pools_that_take_the_whole_group(cluster):
    for number in range(5):
        pool = Pool(50 * GIB, thin_size=50 * GIB, thin_ratio="2.0")
        await cluster.storage.add_node(f"n{number}", HDD=pool)
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{n}", "30Gi", "thin") for n in range(30)])
    results = await decided(cluster.api, names)
    assert (sum(bool(each.node) for each in results.values()), cluster.storage.overfills) == (
        15,
        [],
    )


async def test_a_burst_of_raw_claims_shares_no_disk(cluster):
    for name in await cluster.add_nodes(5, 100):
        await cluster.storage.add_disk_node(name, HDD=[10 * GIB, 50 * GIB, 50 * GIB])
    await cluster.start()
    names = [f"c{number}" for number in range(40)]
    await cluster.create_all(
        objects.claim(name, "5Gi" if at % 2 else "40Gi", "raw") for at, name in enumerate(names)
    )
    await cluster.create_all(objects.claim(f"{name}-log", "1Gi") for name in names)
    await cluster.create_all(objects.pod(name, name, f"{name}-log") for name in names)
    await cluster.bound(15)
    results = await decided(cluster.api, names)
    assert (sum(bool(each.node) for each in results.values()), cluster.storage.overfills) == (
        15,
        [],
    )

    name, node = next((name, each.node) for name, each in results.items() if each.node)
    await cluster.api.create(objects.pod("again", name))
    assert await placed(cluster.api, "again") == node


async def test_a_replacement_starts_on_the_surviving_node_after_the_detach(cluster):
    api = cluster.api
    await cluster.add_nodes(3, 100)
    volume = await cluster.storage.add_volume("data", GIB, ["n0", "n1"], published="n0")
    await api.patch("Node", "n0", {"spec": {"taints": [TAINT]}})
    await api.patch("LocalStorageNode", "n0/status", {"status": {"state": "Offline"}})
    await api.patch("LocalVolume", f"{volume}/status", {"status": {"state": "NotReady"}})
    await api.create(objects.pod("replacement", "data"))
    await cluster.start()
    assert "still attached" in (await decided(api, ["replacement"]))["replacement"].refusal
    await api.patch("LocalVolume", f"{volume}/status", {"status": {"publishedNode": None}})
    assert await placed(api, "replacement") == "n1"


async def test_a_drained_node_s_pod_waits_through_the_migration(cluster):
    api = cluster.api
    await cluster.add_nodes(3, 100)
    volume = await cluster.storage.add_volume("data", GIB, ["n0"])
    await cluster.start()
    tolerations = [{**TAINT, "operator": "Equal"}]
    await api.create(objects.pod("before", "data", tolerations=tolerations))
    assert await placed(api, "before") == "n0"
    assert tolerations[0] in orjson.loads(await annotation(api, "data", TOLERATIONS))

    await api.patch("Node", "n0", {"spec": {"unschedulable": True}})
    await api.delete("Pod", "before")
    await api.patch(
        "LocalVolume", volume, {"metadata": {"annotations": {MIGRATE_STATE: "migrateStarted"}}}
    )
    await api.create(objects.pod("after", "data"))
    assert "is migrating" in (await decided(api, ["after"]))["after"].refusal
    for nodes in (["n0", "n2"], ["n2"]):
        spec = objects.local_volume(volume, GIB, nodes)["spec"]
        await api.patch("LocalVolume", volume, {"spec": spec})
    await api.create(objects.replica(volume, "n2"))
    assert not (await outcomes(api))["after"].node
    await api.patch(
        "LocalVolume", volume, {"metadata": {"annotations": {MIGRATE_STATE: "migrateCompleted"}}}
    )
    assert await placed(api, "after") == "n2"


async def test_replicas_go_to_tainted_nodes_only_as_the_controller_reads_tolerations(cluster):
    api = cluster.api
    for name in ("n0", "n1"):
        tainted = merged(objects.node(name), {"spec": {"taints": [TAINT]}})
        await cluster.storage.add_node(name, tainted, HDD=100 * GIB)
    await cluster.start()
    await cluster.submit(
        [objects.claim("exact", "1Gi", "mirrored")], tolerations=[{**TAINT, "operator": "Equal"}]
    )
    await cluster.submit(
        [objects.claim("loose", "1Gi", "mirrored")], tolerations=[{"operator": "Exists"}]
    )
    await placed(api, "exact")
    skip = "hwameistor.io/skip-affinity-annotations"
    assert skip in (await decided(api, ["loose"]))["loose"].refusal
    await api.patch(CLAIM, "loose", {"metadata": {"annotations": {skip: "true"}}})
    await placed(api, "loose")
    assert cluster.storage.pinned == []


async def test_start_up_repairs_a_running_pod_s_claim(cluster):
    await cluster.add_nodes(1, 100)
    await cluster.storage.add_volume("data", GIB, ["n0"])
    pod = await cluster.api.create(objects.pod("running", "data", nodeName="n0"))
    await cluster.start(scheduler=False)
    written = await annotation(cluster.api, "data", TOLERATIONS)
    assert orjson.loads(written) == pod["spec"]["tolerations"]


async def test_a_preemptor_with_a_replicated_claim_is_not_stranded_by_its_annotations(cluster):
    for name in await cluster.add_nodes(2, 100, cpu="1"):
        await cluster.api.create(objects.pod(f"on-{name}", cpu="1", nodeName=name))
    await cluster.start()
    await cluster.submit(
        [objects.claim("urgent", "1Gi", "mirrored")], cpu="1", priorityClassName="urgent"
    )
    await placed(cluster.api, "urgent")
    assert len(await outcomes(cluster.api)) == 2


async def test_an_aborted_migration_s_copy_gets_no_pod_and_doctor_keeps_the_original(cluster, run):
    api = cluster.api
    await cluster.add_nodes(2, 100)
    volume = await cluster.storage.add_volume("data", GIB, ["n0"])
    await api.patch("LocalVolume", volume, objects.migration_target_added(volume, GIB, "n0", "n1"))
    await api.patch("Node", "n0", {"spec": {"unschedulable": True}})
    await api.create(objects.replica(volume, "n1"), objects.pod("db", "data"))
    await cluster.start()
    assert "may be incomplete" in (await decided(api, ["db"]))["db"].refusal

    marked = {"metadata": {"annotations": {MIGRATE_STATE: "migrateStarted"}}}
    await api.patch("LocalVolume", volume, marked)
    (finding,) = (await report(run))["migrations"]["findings"]
    kubectl(cluster.plane, *shlex.split(finding["fix"])[1:])
    spec = (await api.get("LocalVolume", volume))["spec"]
    assert [each["hostname"] for each in spec["config"]["replicas"]] == ["n0"]
    assert spec["replicaNumber"] == 1
    await api.patch("Node", "n0", {"spec": {"unschedulable": False}})
    assert await placed(api, "db") == "n0"


async def test_thin_claims_avoid_a_nearly_full_pool_and_never_go_to_a_full_one(cluster):
    for name, gib, percent in [("full", 90, "100.00"), ("nearly", 90, "95.00"), ("fresh", 10, "0")]:
        pool = Pool(100 * GIB, thin_size=gib * GIB, thin_data_percent=percent)
        await cluster.storage.add_node(name, HDD=pool)
    await cluster.start()
    await cluster.submit([objects.claim("free", "1Gi", "thin")])
    assert await placed(cluster.api, "free") == "fresh"
    on_full = {"kubernetes.io/hostname": "full"}
    await cluster.submit([objects.claim("bent", "1Gi", "thin")], nodeSelector=on_full)
    assert "physically full" in (await decided(cluster.api, ["bent"]))["bent"].refusal
