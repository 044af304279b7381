"""A drain under real kubelets. It runs last, since it also moves one of the extender's replicas."""

from extender.sandbox import objects
from extender.sandbox.migrations import Migrator
from extender.sandbox.objects import GIB
from tests.nodes.harness.commands import kubectl, run
from tests.nodes.harness.workloads import node_once_running, shell_pod
from tests.support.waiting import eventually

REPLICAS = "/var/lib/replicas"


async def test_a_drained_pod_reads_its_data_on_the_other_node(release, api, storage, nodes):
    for name in nodes:
        await storage.add_storage_node(name, HDD=100 * GIB)
    members = objects.stateful_set("db", 1, [objects.claim("v0", "10Gi")])
    members["spec"]["template"]["spec"] = shell_pod("db", "unused")["spec"] | {"volumes": []}
    await api.create(members)
    await eventually(lambda: api.items("Pod", "default"), "the StatefulSet's pod")
    old = await node_once_running(api, "db-0")
    await kubectl("exec", "db-0", "--", "sh", "-c", "echo written before >/data/note")

    async def copy(volume, source, target):
        folder = f"{REPLICAS}/{volume}"
        packed = await nodes[source].run("sh", "-c", f"tar -cC {folder} . | base64 -w0")
        unpack = f"mkdir -p {folder} && echo {packed} | base64 -d | tar -xC {folder}"
        await nodes[target].run("sh", "-c", unpack)

    try:
        async with Migrator(api, storage).running() as migrator:
            migrator.copy = copy
            await run(
                "extender", "drain", old, "--execute", "--delete-emptydir-data", "--timeout=180"
            )
        assert {old, await node_once_running(api, "db-0")} == nodes.keys()
        assert await kubectl("exec", "db-0", "--", "cat", "/data/note") == "written before\n"
        assert storage.pools[old]["HDD"].volumes == {}
    finally:
        await api.delete("StatefulSet", "db")
        await kubectl("uncordon", old)
