"""The causes that the commands name, beside the real scheduler and workload controllers."""

import orjson

from extender.sandbox import csi, objects
from extender.sandbox.api import path_of
from extender.sandbox.background import bytes_in
from extender.sandbox.migrations import Migrator, migration
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.outcomes import Outcome, outcomes, placed
from extender.sandbox.process import Process
from tests.support.doctor import report
from tests.support.kubectl import NAME, kubectl
from tests.support.random_clusters import HOST
from tests.support.waiting import eventually

CONTROLLERS = "statefulset,deployment,replicaset,job,daemonset,replicationcontroller,resourcequota"
TROUBLES = {
    "cordon": "is cordoned",
    "cpu": "is short of 2 CPU",
    "node-not-ready": "is NotReady",
    "node-gone": "is gone",
}


def start_controllers(plane):
    program = plane.programs / "kube-controller-manager"
    flags = [f"--kubeconfig={plane.kubeconfig}", f"--controllers={CONTROLLERS}"]
    command = [program, *flags, "--secure-port=0", "--leader-elect=false"]
    plane.processes.append(process := Process(program.name, command, plane.folder))
    process.start()


def stateful_set(name, replicas, *claims, **pod):
    labels = {"app": name}
    spec = {
        "replicas": replicas,
        "serviceName": name,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": objects.pod(name, **pod)["spec"]},
        "volumeClaimTemplates": list(claims),
    }
    return objects.new("StatefulSet", name, spec=spec)


def apply(plane, *raws):
    items = {"apiVersion": "v1", "kind": "List", "items": raws}
    kubectl(plane, "apply", "-f", "-", stdin=orjson.dumps(items).decode(), strict=False)


async def answer(run, *words):
    return orjson.loads((await run(*words, "-o", "json")).stdout)


async def test_databases_whose_nodes_go_wrong(cluster, run):
    """Each StatefulSet and each node is named after the cause that it is to show."""
    api, plane = cluster.api, cluster.plane
    start_controllers(plane)
    for name in (*TROUBLES, "spare"):
        await cluster.storage.add_node(name, objects.node(name, "4"), HDD=100 * GIB)
    for name in TROUBLES:
        await cluster.storage.add_volume(f"data-{name}-0", 10 * GIB, [name])
    await api.patch("Node", "cordon", {"spec": {"unschedulable": True}})
    await api.create(objects.pod("neighbour", nodeName="cpu", cpu="3"))
    dead = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    await api.patch("Node", "node-not-ready/status", dead)
    taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
    await api.patch("Node", "node-not-ready", {"spec": {"taints": [taint]}})
    await api.delete("Node", "node-gone")
    await api.create(
        objects.claim("never", "1Gi"), objects.pod("direct", "never", nodeName="spare")
    )
    await api.create(csi.csi_driver(), csi.csi_class())
    await api.create(csi.figure("only", "lvm", {"kubernetes.io/hostname": "cpu"}, GIB))
    drivers = {"drivers": [{"name": csi.DRIVER, "nodeID": "id"}]}
    registered = {"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "spec": drivers}
    apply(plane, *(registered | {"metadata": {"name": name}} for name in ("cpu", "spare")))
    await cluster.start()
    for name in TROUBLES:
        await api.create(stateful_set(name, 1, objects.claim("data", "10Gi"), cpu="3"))

    async def events():
        posted = [e for e in await api.items("Event") if e["reason"] == "DataNodeUnavailable"]
        return len(posted) == 4 and {e["involvedObject"]["name"]: e["message"] for e in posted}

    posted = await eventually(events, "an Event on each pod")
    pending = {each["pod"]: each for each in (await answer(run, "pending"))["pods"]}
    scheduled = await outcomes(api)
    for cause, clause in TROUBLES.items():
        words, pod = f"its volume is on {cause}, which {clause}", pending[f"default/{cause}-0"]
        assert (pod["cause"], pod["causes"][0]["reason"]) == (cause, words)
        assert words in posted[f"{cause}-0"]
        assert scheduled[f"{cause}-0"].refusal
    assert pending["default/direct"]["cause"] == "node-name"
    (explained,) = (await answer(run, "explain", "cpu-0"))["pods"]
    assert explained["cause"]["reason"].endswith(TROUBLES["cpu"])
    assert (await answer(run, "capacity"))["totals"][0]["unavailable"] == 180 * GIB

    checks = await report(run)
    kubectl(plane, "delete", "csinodes", "cpu", "spare")
    gone, not_ready, direct = (each["message"] for each in checks["stranded pods"]["findings"])
    assert checks["stranded pods"]["result"] == "failure"
    assert (gone.split()[-1], not_ready.split()[-1]) == (
        "default/node-gone-0",
        "default/node-not-ready-0",
    )
    assert "will never be provisioned" in direct
    (silent,) = checks["nodes without capacity"]["findings"]
    assert "runs on spare but" in silent["message"]

    # Each cause was the true one: mending it, and nothing else, lets the pod run.
    await api.patch("Node", "cordon", {"spec": {"unschedulable": None}})
    await api.delete("Pod", "neighbour")
    await api.patch("Node", "node-not-ready", {"spec": {"taints": None}})
    await api.create(objects.node("node-gone", "4"))
    nodes = await cluster.bound(5)
    assert {name: nodes[f"{name}-0"] for name in TROUBLES} == {name: name for name in TROUBLES}
    assert "never" not in await cluster.selected_nodes()


async def test_what_is_stuck_is_named_and_its_remedy_frees_it(cluster, run):
    """A member on a dead node, a rejected migration, a stray helper and a clone without room."""
    api, storage = cluster.api, cluster.storage
    start_controllers(cluster.plane)
    for name in ("dead", "a", "b"):
        await storage.add_node(name, HDD=100 * GIB)
    for name in ("moving", "source"):
        await storage.add_volume(name, 10 * GIB, ["a"])
    await storage.add_snapshot("nightly", "source")
    async with csi.CsiDriver(api, 0.1).running() as driver, Migrator(api, storage).running():
        await driver.install()
        await driver.add_pool(["full"], 100 * GIB)
        await cluster.start("--startup-quiet=0")
        slow_to_stop = {"nodeSelector": {HOST: "dead"}, "terminationGracePeriodSeconds": 30}
        await api.create(stateful_set("db", 1, **slow_to_stop))
        await cluster.submit([objects.claim(n, "40Gi", "lvm") for n in ("original", "filler")])
        await cluster.bound(3)
        await driver.add_pool(["empty"], 100 * GIB)

        dead = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        await api.patch("Node", "dead/status", dead)
        await api.call("DELETE", path_of("Pod", "db-0"))
        await api.create(migration("m", "volume-moving", "a", "nowhere"))
        helper = objects.claim("prime-1", "10Gi", dataSource=objects.snapshot_source("nightly"))
        storage.ignored.add("prime-1")
        await api.create(merged(helper, {"metadata": {"annotations": {SELECTED_NODE: "b"}}}))
        source = objects.clone_source("original")
        await cluster.submit([objects.claim("clone", "40Gi", "lvm", dataSource=source)])

        async def stuck():
            rejected = (await api.get("LocalVolumeMigrate", "m")).get("status", {}).get("message")
            figure = bytes_in((await api.get("CSIStorageCapacity", "lvm-full"))["capacity"])
            return rejected and figure == 20 * GIB and (await outcomes(api))["clone"].refusal

        await eventually(stuck, "the migration and the clone to be refused")
        pending, checks = await answer(run, "pending"), await report(run)
        ((clone, *_),) = (each["causes"] for each in pending["pods"])
        assert clone["reason"].startswith("its clone source is on full, which is short of")
        (member,) = pending["workloads"]
        assert (member["workload"], member["cause"]) == ("default/db", "node-not-ready")
        (rejected,) = checks["stuck migrations"]["findings"]
        assert rejected["message"].endswith("The controller says: invalid target node")
        (misplaced,) = checks["pinned claims"]["findings"]
        assert "its selected node is b, but its snapshot is on a" in misplaced["message"]

        assert (await run(rejected["fix"], command=["sh", "-c"])).returncode == 0
        await api.delete("Pod", "filler")
        await api.delete("PersistentVolumeClaim", "filler")
        await api.delete("Pod", "db-0")
        assert await placed(api, "clone") == "full"

        async def freed():
            successor = [p for p in await api.items("Pod") if p["metadata"]["name"] == "db-0"]
            return successor and not await api.items("LocalVolumeMigrate")

        await eventually(freed, "a new db-0, and the migration to end")
        assert (await answer(run, "pending"))["workloads"] == []


async def test_the_shipped_priority_class_gets_a_database_its_node_back(cluster, run):
    api, name = cluster.api, f"{NAME}-local-data"
    start_controllers(cluster.plane)
    await cluster.storage.add_node("a", objects.node("a", "4"), HDD=100 * GIB)
    await cluster.storage.add_volume("data-db-0", 10 * GIB, ["a"])
    await api.create(objects.pod("web", nodeName="a", cpu="3", schedulerName="default-scheduler"))
    await cluster.start()
    await api.create(stateful_set("db", 1, objects.claim("data", "10Gi"), cpu="3"))

    async def refused():
        return (await outcomes(api)).get("db-0", Outcome()).refusal

    await eventually(refused, "db-0 to be refused")
    (group,) = (await answer(run, "pending"))["groups"]
    assert (group["cause"], f"priorityClassName: {name}" in group["remedy"]) == ("cpu", True)
    (finding,) = (await report(run))["priorities"]["findings"]
    assert (finding["level"], "StatefulSet default/db." in finding["message"]) == ("warning", True)
    assert (await run(finding["fix"], command=["sh", "-c"])).returncode == 0

    async def runs_alone():
        # A StatefulSet does not replace a Pending pod by itself.
        for pod in await api.items("Pod"):
            if pod["metadata"]["name"] == "db-0" and not pod["spec"]["priority"]:
                await api.delete("Pod", "db-0")
        found = await outcomes(api)
        return found.get("db-0") == Outcome("a") and "web" not in found

    await eventually(runs_alone, "db-0 to take the place of web")
    assert (await report(run))["priorities"]["result"] == "ok"


async def test_workloads_under_a_quota(cluster, run):
    plane, scope = cluster.plane, ("-n", "limited")
    start_controllers(plane)
    kubectl(plane, "create", "namespace", "limited")
    kubectl(plane, "create", "quota", "few", "--hard=pods=0", *scope)

    async def counted():
        return kubectl(plane, "get", "quota", "few", *scope, "-o", "jsonpath={.status.used.pods}")

    await eventually(counted, "the quota to be counted")
    apply(plane, objects.merged(stateful_set("db", 3), {"metadata": {"namespace": "limited"}}))
    kubectl(plane, "create", "deployment", "web", "--image=pause", "--replicas=2", *scope)
    kubectl(plane, "create", "job", "batch", "--image=pause", *scope)
    await cluster.add_nodes(2, 1)
    template = stateful_set("old", 1)["spec"]["template"]
    unknown_class = merged(template, {"spec": {"priorityClassName": "missing"}})
    agents = {"template": unknown_class, "selector": {"matchLabels": {"app": "old"}}}
    old = {"apiVersion": "v1", "kind": "ReplicationController", "spec": {"template": template}}
    apply(
        plane,
        objects.new("DaemonSet", "agent", spec=agents, metadata={"namespace": "limited"}),
        old | {"metadata": {"name": "old", "namespace": "limited"}},
    )

    async def refused():
        events = await cluster.api.items("Event", "limited")
        failed = {e["involvedObject"]["uid"] for e in events if e["reason"] == "FailedCreate"}
        status = (await cluster.api.get("DaemonSet", "agent", "limited"))["status"]
        return len(failed) == 5 and status["desiredNumberScheduled"]

    async def blocked():
        found = (await answer(run, "pending", *scope))["workloads"]
        return [(w["kind"], w["workload"], w["missing"], w["cause"]) for w in found]

    async def first_member_exists():
        return "pod/db-0" in kubectl(plane, "get", "pods", *scope, "-o", "name")

    try:
        await eventually(refused, "each controller to be refused")
        assert await blocked() == [
            ("DaemonSet", "limited/agent", 2, "admission"),
            ("Job", "limited/batch", 1, "quota"),
            ("StatefulSet", "limited/db", 3, "quota"),
            ("ReplicationController", "limited/old", 1, "quota"),
            ("Deployment", "limited/web", 2, "quota"),
        ]
        # Their Events remain, and db still lacks two pods, but now it only waits for db-0.
        kubectl(plane, "scale", "deployment", "web", "--replicas=0", *scope)
        kubectl(plane, "delete", "job/batch", "daemonset/agent", "rc/old", *scope)
        kubectl(plane, "delete", "quota", "few", *scope)
        kubectl(plane, "annotate", "statefulset", "db", "retry=now", *scope)
        await eventually(first_member_exists, "db-0 to be created")
        assert await blocked() == []
    finally:
        kinds = "deployments,replicasets,statefulsets,daemonsets,rc,jobs,pods,events"
        kubectl(plane, "delete", kinds, "--all", "--wait=false", *scope)
