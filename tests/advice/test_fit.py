"""fit, and explain with a file."""

import pytest

from extender.errors import CommandError
from extender.sandbox import objects
from extender.sandbox.objects import GIB, merged
from extender.sandbox.pools import Disks, disk_node
from tests.support.advice import ask, by_pod
from tests.support.csi import CsiWorld
from tests.support.random_clusters import HOST, REQUIRED, stateful_set
from tests.support.world import NODES


def database(name="db", replicas=5, size="60Gi", storage_class="ssd", **spec):
    pod = objects.pod(name, labels={"app": name}, **spec)
    raw = stateful_set(pod, replicas, objects.claim("data", size, storage_class))
    return merged(raw, {"spec": {"selector": {"matchLabels": {"app": name}}}})


def workload(kind, pod=None, **spec):
    pod = pod or objects.pod("w")
    template = {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    head = {"apiVersion": version, "kind": kind, "metadata": {"name": "w"}}
    return head | {"spec": {"template": template, **spec}}


async def nodes(world, path):
    return {name: each["node"] for name, each in (await by_pod(world, "fit", "-f", path)).items()}


async def test_each_pod_takes_room_from_the_next(world, file):
    answer = await ask(world, "fit", "-f", file(database()), "-o", "json")
    pods = answer.json["pods"]
    assert (answer.status, answer.json["fits"]) == (1, False)
    assert [each["node"] for each in pods] == ["a", "b", "c", None, None]
    assert [(c["rule"], c["nodes"], c["missing"]) for c in pods[3]["causes"]] == [
        ("capacity", 3, "20Gi on a")
    ]
    assert (world.client.created, world.client.patched) == ([], [])


async def test_the_table_says_how_many_fit_and_what_was_not_checked(world, file):
    answer = await ask(world, "fit", "-f", file(database(replicas=3)))
    assert (answer.status, answer.text.splitlines()[0]) == (0, "3 of 3 pods fit")
    assert "Not checked: preemption" in answer.text


async def test_explain_says_that_it_judged_only_the_first(world, file):
    (explained,) = (await by_pod(world, "explain", "-f", file(database()))).values()
    assert explained["canRun"]
    assert "only the first of its 5 pods is judged here; 3 of them fit" in explained["notes"][0]


async def test_two_workloads_share_the_room(world, file):
    path = file(*(database(name, 1, "150Gi", "hdd") for name in ("one", "two")))
    assert await nodes(world, path) == {"one-0": "a", "two-0": None}
    explained = await by_pod(world, "explain", "-f", path)
    assert [each["canRun"] for each in explained.values()] == [True, False]


async def test_every_replica_takes_room(world, file):
    world.nodes(100)
    placed = await nodes(world, file(database(replicas=3, storage_class="mirrored")))
    assert [bool(node) for node in placed.values()] == [True, False, False]


async def test_a_published_pool_and_a_raw_disk_are_used_up_too(file):
    world = CsiWorld()
    placed = await nodes(world, file(database(storage_class="lvm")))
    assert list(placed.values()) == [*NODES, None, None]
    world.add(disk_node("b", {"HDD": Disks([100 * GIB, 100 * GIB])}))
    placed = await nodes(world, file(database(replicas=3, size="1Gi", storage_class="raw")))
    assert list(placed.values()) == ["b", "b", None]


@pytest.mark.parametrize("order", [list, reversed])
async def test_a_job_runs_beside_the_member_whose_claim_it_mounts(world, file, order):
    job = workload("Job", objects.pod("w", "data-db-1"))
    cron = {**job, "kind": "CronJob", "spec": {"jobTemplate": {"spec": job["spec"]}}}
    placed = await nodes(world, file(*order([database(replicas=3), cron])))
    assert placed["w"] == placed["db-1"]
    assert sorted(placed[f"db-{at}"] for at in range(3)) == NODES


async def test_a_pod_may_follow_one_that_comes_later_in_the_file(world, file):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": HOST}
    follower = objects.pod("follower", affinity={"podAffinity": {REQUIRED: [term]}})
    placed = await nodes(world, file(follower, database(replicas=1, storage_class="hdd")))
    assert placed == {"follower": "a", "db-0": "a"}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (database(storage_class="sdd"), "there is no StorageClass sdd; did you mean"),
        (objects.pod("w", "lgos"), "there is no claim default/lgos; did you mean logs?"),
        (objects.pod("w", cpu="5"), "not enough free cpu; short by 1 CPU on a"),
        (objects.pod("w", nodeName="d"), "the pod is for node d"),
        (objects.pod("w", schedulingGates=[{"name": "quota"}]), "the scheduling gate quota"),
        (database(storage_class=""), "it has no StorageClass, and no Available volume"),
    ],
)
async def test_a_refusal_names_its_cause(world, file, document, words):
    world.claim("logs", 1)
    answer = await ask(world, "fit", "-f", file(document))
    assert (answer.status, words in answer.text) == (1, True), answer.text


@pytest.mark.parametrize("command", ["fit", "explain"])
@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (
            {
                "annotations": {
                    "rules": "[{name: topology-distance, limit: node}]",
                    "peers": "app=bd",
                }
            },
            "no peer matches app=bd",
        ),
        ({"schedulerName": "hwameistor-schedular"}, "did you mean hwameistor-scheduler?"),
        ({"resourceClaims": [{"name": "gpu"}]}, "its resourceClaims were not checked"),
    ],
)
async def test_a_pod_that_passes_for_a_doubtful_reason_has_a_note(
    world, file, command, spec, words
):
    answer = await ask(world, command, "-f", file(objects.pod("w", **spec)))
    unjudged = command == "fit" and "annotations" not in spec
    assert (answer.status, words in answer.text) == (3 * unjudged, True), answer.text


async def test_with_the_only_node_cordoned_it_cannot_run(world):
    for name in "bc":
        world.delete("Node", name)
    world.patch("Node", "a", spec={"unschedulable": True})
    world.pod("p")
    explained = (await by_pod(world, "explain", "p"))["p"]
    assert not explained["canRun"]
    assert [(v["rule"], v["remedy"]) for v in explained["verdicts"]] == [
        ("cordon", "kubectl uncordon NODE")
    ]


async def test_a_running_pod_is_not_in_its_own_way(world):
    world.pod("p", cpu="3", nodeName="a", nodeSelector={HOST: "a"})
    assert (await by_pod(world, "explain", "p"))["p"]["canRun"]


@pytest.mark.parametrize(
    ("document", "names"),
    [
        (workload("Deployment"), ["w"]),
        (workload("Deployment", replicas=2), ["w-0", "w-1"]),
        (workload("Deployment", replicas=0), []),
        (workload("Job", parallelism=5, completions=2), ["w-0", "w-1"]),
        (workload("DaemonSet"), ["w-0", "w-1", "w-2"]),
        (workload("DaemonSet", objects.pod("w", nodeSelector={HOST: "b"})), ["w"]),
        (workload("StatefulSet", replicas=2, ordinals={"start": 7}), ["w-7", "w-8"]),
    ],
)
async def test_a_workload_has_the_pods_that_its_controller_would_make(world, file, document, names):
    assert list(await nodes(world, file(document))) == names


async def test_an_installed_release_keeps_its_volumes_and_replaces_its_pods(world, file):
    world.bound("data-db-0", ["b"], 60, pool_class="SSD")
    owner = {"kind": "StatefulSet", "uid": "db", "controller": True}
    running = objects.pod("db-0", "data-db-0", cpu="3", labels={"app": "db"}, nodeName="b")
    world.add(merged(running, {"metadata": {"ownerReferences": [owner]}}))
    placed = await nodes(world, file(database(replicas=3, cpu="3")))
    assert placed == {"db-0": "b", "db-1": "a", "db-2": "c"}
    # The controller replaces no member while a new one is missing.
    pods = await by_pod(world, "fit", "-f", file(database(replicas=4, cpu="3")))
    assert [pods[name]["causes"][0]["rule"] for name in ("db-0", "db-3")] == ["rollout", "cpu"]


async def test_a_static_volume_serves_one_claim(world, file):
    on_c = {"matchExpressions": [{"key": HOST, "operator": "In", "values": ["c"]}]}
    affinity = {"required": {"nodeSelectorTerms": [on_c]}}
    volume = objects.available_volume("disk", 100 * GIB, "manual", nodeAffinity=affinity)
    manual = objects.storage_class("manual", "kubernetes.io/no-provisioner")
    path = file(manual, volume, database(replicas=2, storage_class="manual"))
    assert await nodes(world, path) == {"db-0": "c", "db-1": None}


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (workload("Deployment", replicas=10**9), "there are over 10,000 pods"),
        (workload("Deployment", replicas=-1), "asks for -1 pods"),
        (workload("Deployment", replicas="3"), "replicas must be"),
        (database(size="60GB"), "60GB"),
        (objects.pod("w", cpu="lots"), "lots"),
        (workload("Statefulset"), "there is no kind Statefulset; did you mean StatefulSet?"),
    ],
)
async def test_a_mistake_is_named_with_its_line(world, file, document, words):
    with pytest.raises(CommandError, match=r"release\.yaml, line 3: ") as raised:
        await ask(world, "fit", "-f", file("# A comment", document))
    assert words in str(raised.value)
