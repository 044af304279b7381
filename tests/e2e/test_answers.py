"""explain, capacity and doctor, run as a person runs them."""

import shlex

import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, merged
from extender.sandbox.pools import Pool
from extender.sandbox.process import free_port
from tests.support.doctor import failures
from tests.support.kubectl import MANIFESTS, NAME, kubectl

WORKLOADS = """
apiVersion: v1
kind: ConfigMap
metadata: {name: ignored}
---
kind: List
items:
  - apiVersion: apps/v1
    kind: StatefulSet
    metadata: {name: db}
    spec:
      selector: {matchLabels: {app: db}}
      template:
        metadata: {labels: {app: db}}
        spec: {schedulerName: hwameistor-scheduler, containers: [{name: c, image: c}]}
      volumeClaimTemplates:
        - metadata: {name: data}
          spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
  - apiVersion: storage.k8s.io/v1
    kind: StorageClass
    volumeBindingMode: WaitForFirstConsumer
    metadata: {name: planned, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
    provisioner: lvm.hwameistor.io
    parameters: {poolClass: HDD, replicaNumber: "1"}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  schedule: "@daily"
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{name: c, image: c}]
          volumes:
            - name: scratch
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    accessModes: [ReadWriteOnce]
                    storageClassName: mirrored
                    resources: {requests: {storage: 1073741824}}
          tolerations: [{operator: Exists}]
"""


def pinned(name, size, node):
    return merged(objects.claim(name, size), {"metadata": {"annotations": {SELECTED_NODE: node}}})


@pytest.fixture
async def crowded(cluster):
    """n0 to n7 have 10Gi free, and `roomy` 100Gi with 30Gi of it promised."""
    cluster.storage.working.clear()
    await cluster.add_nodes(8, 10)
    await cluster.storage.add_node("roomy", HDD=100 * GIB)
    await cluster.api.create(objects.node("diskless"), pinned("promised", "30Gi", "roomy"))


async def test_explain_gives_verdicts_figures_and_remedies_and_changes_nothing(
    cluster, run, crowded
):
    await cluster.submit([objects.claim("large", "80Gi", "mirrored")])
    before = [await cluster.api.items(kind) for kind in ("Pod", "PersistentVolumeClaim", "Event")]
    output = (await run("explain", "pod/large", command=["kubectl", "extender"])).stdout
    for words in [
        "Pod default/large: 0 of 10 nodes pass",
        "n0, n1, n2, n3, n4, n5 and 2 more",
        "needs 80Gi, 10Gi free",
        "needs 80Gi, 70Gi free after 30Gi promised",
        "Waits for free space. To unblock it: delete volumes",
        "Not counted: space reserved for pods that are being placed",
    ]:
        assert words in output
    assert "\x1b" not in output
    assert before == [
        await cluster.api.items(kind) for kind in ("Pod", "PersistentVolumeClaim", "Event")
    ]


async def test_explain_judges_a_file_before_anything_is_created(run, crowded):
    result = await run("explain", "-f", "-", "-n", "shop", "-o", "json", stdin=WORKLOADS)
    database, job = orjson.loads(result.stdout)["pods"]
    assert (database["pod"], database["canRun"]) == ("shop/db-0", True)
    assert [(each["rule"], len(each["nodes"])) for each in database["verdicts"]] == [
        ("", 1),
        ("node", 1),
        ("capacity", 8),
    ]
    assert job["verdicts"][0]["nodes"][0] == {
        "name": "roomy",
        "figures": "needs 1Gi, 20Gi free after 80Gi promised; needs 2 nodes, 9 with room",
        "score": 10,
    }


async def test_explain_asks_providers_and_finds_a_pinned_claim(cluster, run, crowded, server):
    server.costs["latency"] = {"n0": 7}
    await cluster.api.create(
        pinned("stuck", "20Gi", "n0"),
        objects.pod("stuck", "stuck"),
        objects.pod("priced", annotations={"rules": "[{name: latency}]"}),
    )
    assert (
        "latency costs 7"
        in (await run("explain", "priced", f"--provider=latency={server.address}")).stdout
    )
    output = (await run("explain", "stuck")).stdout
    assert "claim default/stuck is pinned to node n0, which is full" in output


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["webb"], None, "there is no pod webb in namespace default; did you mean web?"),
        (["web", "--context=other"], None, "other"),
        (["-f", "missing.yaml"], None, "cannot read missing.yaml"),
        (["-f", "-"], "kind: Service", "the input has no Pod"),
        (["-f", "-"], "- kind: Pod", "a document must be an object, not a list"),
        (["-f", "-"], "{kind: Job, metadata: {name: j}}", "Job.apiVersion is missing"),
        (["-f", "-"], "{kind: Pod, metadata: {name: 2026}}", "name must be a string"),
    ],
)
async def test_explain_names_a_mistake_in_one_line(cluster, run, arguments, stdin, words):
    await cluster.api.create(objects.pod("web"))
    result = await run("explain", *arguments, stdin=stdin)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, words in line) == (1, True), line


async def test_capacity_shows_used_promised_and_free(cluster, run, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    cluster.storage.working.clear()
    await cluster.storage.add_node("a", HDD=Pool(90 * GIB, thin_size=30 * GIB, thin_ratio="2"))
    await cluster.storage.add_disk_node("a", HDD=[10 * GIB, 20 * GIB])
    raw = merged(pinned("raw", "1Gi", "a"), {"spec": {"storageClassName": "raw"}})
    await cluster.api.create(pinned("promised", "15Gi", "a"), raw)
    pools = orjson.loads((await run("capacity", "-o", "json")).stdout)["pools"]
    assert {
        each["pool"]: [each[key] // GIB for key in ("used", "promised", "free")] for each in pools
    } == {
        "HDD": [30, 15, 45],
        "HDD thin": [0, 0, 60],
        "HDD disks": [0, 10, 20],
    }
    assert "█" * 10 + "▒" * 5 + "░" * 15 in (await run("capacity")).stdout


async def test_doctor_finds_what_is_wrong_and_its_commands_mend_it(cluster, run, crowded):
    api, plane = cluster.api, cluster.plane
    await cluster.storage.add_volume("moving", GIB, ["n1"], migrating=True)
    await api.create(objects.new("LocalVolumeMigrate", "m", spec={"volumeName": "volume-moving"}))
    assert await failures(run) == []

    await api.patch("LocalVolumeMigrate", "m/status", {"status": {"state": "Aborted"}})
    await api.patch("Node", "n2", {"spec": {"unschedulable": True}})
    await api.create(
        *(pinned(f"on-{node}", "20Gi", node) for node in ("n0", "n2", "gone")),
        objects.pod("stray", "moving", schedulerName=None),
    )
    kubectl(plane, "create", "deployment", "hwameistor-scheduler", "--image=old")
    kubectl(plane, "delete", "clusterrolebinding", NAME)
    try:
        found = await failures(run)
        expected = [
            "kube-placement-extender may not",
            "the old scheduler default/hwameistor-scheduler still runs",
            "pod default/stray has a HwameiStor volume but uses the default scheduler",
            "volume volume-moving is marked as migrating",
            *("n0, which is full", "n2, which is cordoned", "gone, which is missing"),
        ]
        assert [sum(words in each["message"] for each in found) for words in expected] == [1] * len(
            found
        )
        for each in found:
            kubectl(plane, *shlex.split(each["fix"].replace("manifests", str(MANIFESTS)))[1:])
        assert await failures(run) == []
    finally:
        kubectl(plane, "apply", "-k", MANIFESTS)
        kubectl(plane, "delete", "deployment", "hwameistor-scheduler")


async def test_doctor_checks_classes_providers_and_a_scheduler_s_configuration(
    cluster, run, tmp_path
):
    await cluster.api.create(
        merged(
            objects.storage_class("hasty", replicaNumber=None), {"volumeBindingMode": "Immediate"}
        ),
        objects.policy("fast", ("latency", "1", "2"), ("jitter", "1", "2")),
        objects.offer("o", ["fast", "absent"], objects.target()),
    )
    config = tmp_path / "scheduler.yaml"
    config.write_text(
        (MANIFESTS / "base/scheduler-config.yaml")
        .read_text()
        .replace("ignorable: false", "ignorable: true")
        .replace("qps: 500", "")
    )
    flags = [f"--scheduler-config={config}", f"--provider=jitter=127.0.0.1:{free_port()}"]
    expected = [
        "clientConnection.qps should be 500",
        *["podMaxBackoffSeconds should be 1"] * (cluster.plane.version < (1, 33)),
        "ignorable should be false",
        "replicaNumber of StorageClass hasty is missing",
        "StorageClass hasty lacks volumeBindingMode",
        "names ConstraintPolicy absent",
        "rule latency of policy default/fast has no provider",
        "cannot connect to 127.0.0.1",
    ]
    for words, finding in zip(expected, await failures(run, *flags), strict=True):
        assert words in finding["message"]
    result = await run("doctor", *flags)
    assert "kubectl replace --force -f hasty.yaml" in result.stdout


async def test_a_cluster_that_cannot_be_reached_is_one_line(cluster, run):
    nowhere = cluster.plane.write_kubeconfig(cluster.plane.folder / "nowhere", free_port())
    result = await run("capacity", f"--kubeconfig={nowhere}")
    assert result.stderr.startswith("extender: cannot reach the API server")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
