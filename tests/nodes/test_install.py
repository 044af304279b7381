"""What the README's commands install, under real kubelets."""

import orjson

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.nodes.harness.commands import attempt, kubectl, run
from tests.nodes.harness.release import NAMESPACE, name_of, restarts
from tests.nodes.harness.workloads import node_once_running, shell_pod


def test_the_replicas_start_on_different_nodes_without_a_restart(first_pods, nodes):
    assert {pod["spec"]["nodeName"] for pod in first_pods} == nodes.keys()
    assert [restarts(pod) for pod in first_pods] == [{"extender": 0, "kube-scheduler": 0}] * 2


async def test_pods_run_where_their_volumes_fit_and_return_to_their_data(
    release, api, storage, nodes
):
    # Each claim fits on one node only, whichever is placed first.
    await storage.add_storage_node("node-1", HDD=100 * GIB, SSD=10 * GIB)
    await storage.add_storage_node("node-2", HDD=10 * GIB, SSD=100 * GIB)
    await api.create(objects.storage_class("ssd", poolClass="SSD"))
    homes = {"hdd": "node-1", "ssd": "node-2"}
    for name in homes:
        await api.create(objects.claim(name, "60Gi", name), shell_pod(name, name))
    assert {name: await node_once_running(api, name) for name in homes} == homes

    for name, home in homes.items():
        await kubectl("exec", name, "--", "sh", "-c", f"echo written by {name} >/data/note")
        volume = (await api.get("PersistentVolumeClaim", name))["spec"]["volumeName"]
        on_the_node = await nodes[home].run("cat", f"/var/lib/replicas/{volume}/note")
        assert on_the_node == f"written by {name}\n"

    # The volumes have no node affinity, so only the extender keeps the pods from the other node.
    await kubectl("delete", "pod", *homes)
    for name, home in homes.items():
        elsewhere = {"key": "kubernetes.io/hostname", "operator": "NotIn", "values": [home]}
        wish = {"weight": 100, "preference": {"matchExpressions": [elsewhere]}}
        affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
        await api.create(shell_pod(name, name, affinity=affinity))
    assert {name: await node_once_running(api, name) for name in homes} == homes
    for name in homes:
        assert await kubectl("exec", name, "--", "cat", "/data/note") == f"written by {name}\n"

    report = orjson.loads(await run("extender", "doctor", "--output=json"))
    assert [check for check in report["checks"] if check["result"] != "ok"] == []


async def test_the_image_has_no_demo_and_says_so(release):
    leader, _ = await release.settled()
    in_image = ["kubectl", "exec", "-n", NAMESPACE, name_of(leader), "-c", "extender", "--"]
    listing = "cd /opt/extender/lib/*/site-packages && ls -R extender"
    files = await run(*in_image, "sh", "-c", listing)
    assert "serve.py" in files
    assert [name for name in files.split() if "sandbox" in name or "demo" in name] == []

    demo = await attempt(*in_image, "extender", "demo")
    assert demo.returncode == 1
    assert demo.stderr.startswith("extender: the demo is not in the container image: ")
