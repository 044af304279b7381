"""drain, recover and rebalance, carried out with the real scheduler and controller manager."""

import asyncio
import re
from random import Random

import pytest

from extender.errors import CommandError
from extender.sandbox import csi, objects
from extender.sandbox.kubelets import is_ready
from extender.sandbox.migrations import replica_nodes
from extender.sandbox.objects import GIB, MIGRATE_STATE
from tests.support.move_stage import staged
from tests.support.moves import DEAD
from tests.support.waiting import eventually


@pytest.fixture
async def stage(cluster):
    async with staged(cluster) as stage:
        yield stage


async def test_a_node_is_emptied_while_new_claims_keep_arriving(stage, run):
    api, storage = stage.api, stage.cluster.storage
    await stage.add_nodes(old=(100, "8"), b=(60, "5"), c=(60, "5"), roomy=(150, "1"))
    await stage.members("db", [["old"], ["old"], ["b"]], gib=[20], cpu="2")
    await storage.add_volume("v0-db-3", 20 * GIB, ["old"])
    await storage.add_volume("idle", 20 * GIB, ["old"])
    await stage.settled()

    stage.migrator.copying = False
    draining = asyncio.create_task(run("drain", "old", "--execute", "--timeout=90"))
    await eventually(lambda: stage.migrator.seen or draining.done(), "the first migration")
    # Together these want all the room that is left, and all of the CPU.
    late = await stage.cluster.submit([objects.claim(f"late-{n}", "20Gi") for n in range(14)])
    await stage.cluster.create_all(objects.pod(f"hungry-{n}", cpu="2") for n in range(3))
    await stage.cluster.attempted([*late, "hungry-0", "hungry-1", "hungry-2"])
    stage.migrator.copying = True
    result = await draining
    assert result.returncode == 0, result.stdout + result.stderr

    printed = dict(re.findall(r"migrate default/(\S+) \(20Gi\) from old to (\w+)", result.stdout))
    homes, pods = await stage.homes(), await stage.settled()
    assert {claim: homes[claim] for claim in printed} == {c: [n] for c, n in printed.items()}
    assert (len(printed), storage.pools["old"]["HDD"].volumes) == (4, {})
    assert set(pods.values()) <= {"b", "c"}
    assert len(homes) > 8
    await stage.assert_nothing_was_harmed()

    await stage.command("drain", "old", "--cancel")
    node = await api.get("Node", "old")
    assert (node["spec"], list(node["metadata"]["labels"])) == ({}, ["kubernetes.io/hostname"])


@pytest.mark.parametrize(
    ("seed", "victims"),
    [
        (0, "command"),
        pytest.param(1, "extender", marks=pytest.mark.slow),
        *(pytest.param(seed, "command and extender", marks=pytest.mark.slow) for seed in range(4)),
    ],
)
async def test_a_plan_is_carried_out_as_printed_wherever_it_is_killed(stage, seed, victims):
    random = Random(seed)
    others = {f"n{at}": (random.choice([100, 150, 200]), random.choice("468")) for at in range(3)}
    await stage.add_nodes(old=(100, "8"), **others)
    sizes = [random.randint(5, 15) for _ in range(1 + seed % 2)]
    await stage.members("db", [["old"], [random.choice([*others])]], sizes, cpu=random.choice("12"))
    await stage.cluster.storage.add_volume("idle", random.randint(5, 30) * GIB, ["old"])
    if seed % 2 == 0:
        old = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["old"]}]}
        wish = {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": old}]
        }
        await stage.members(
            "queue", [["old", random.choice([*others])]], affinity={"nodeAffinity": wish}
        )
        await stage.members("web", [[]], gib=[], affinity={"nodeAffinity": wish})
    await stage.settled()
    before, plan = await stage.homes(), await stage.command("drain", "old")
    assert {s["action"] for s in plan["steps"]} == (
        {"migrate"} if seed % 2 else {"migrate", "fail-over", "evict"}
    )

    assert len(await stage.killed_at_every_write("drain", "old", victims=victims)) > 10
    for each in plan["volumes"]:
        nodes = before[each["claim"].removeprefix("default/")]
        nodes[:] = [*(node for node in nodes if node != "old"), each["to"]]
    assert await stage.homes() == before
    pods = await stage.settled()
    assert "old" not in pods.values()
    for step in (each for each in plan["steps"] if each["claims"]):
        assert all(pods[pod.removeprefix("default/")] == step["to"] for pod in step["pods"])
    await stage.assert_nothing_was_harmed()


async def test_a_stuck_or_aborted_step_stops_the_run_and_loses_nothing(stage):
    api = stage.api
    await stage.add_nodes(old=(100, "8"), new=(100, "8"))
    await stage.members("db", [["old"], ["new"]])
    await stage.settled()

    await stage.set_ready("Pod", "db-1", False)
    await stage.stops_with("only 1 of the 2 members", "drain", "old")
    assert is_ready(await api.get("Pod", "db-0"))
    assert "Reserved: stop default/db-0" in str((await stage.command("rebalance"))["notes"])
    assert len((await stage.command("drain", "old", "--cancel"))["cancelled"]) == 1
    assert await stage.records() == []
    await stage.set_ready("Pod", "db-1", True)

    stage.migrator.copying = False
    await stage.stops_with(r"is at SyncReplica: waiting for the copy.*Do not abort", "drain", "old")
    with pytest.raises(CommandError, match="nothing was cancelled"):
        await stage.command("drain", "old", "--cancel")
    await api.patch("LocalVolumeMigrate", "extender-volume-v0-db-0", {"spec": {"abort": True}})
    stage.migrator.copying = True
    for _ in range(2):
        await stage.stops_with("Do not migrate it again", "drain", "old")
    assert (len(stage.migrator.seen), stage.migrator.lost) == (1, [])
    volume = await api.get("LocalVolume", "volume-v0-db-0")
    assert replica_nodes(volume) == ["old", "new"]
    assert volume["metadata"]["annotations"][MIGRATE_STATE] == "migrateStarted"

    # What the command kept from happening: a bare cordon has the evictor migrate it again.
    await stage.cluster.storage.add_node("third", HDD=100 * GIB)
    await api.patch("Node", "old", {"metadata": {"labels": {"hwameistor.io/eviction": None}}})
    assert await eventually(lambda: stage.migrator.lost) == ["volume-v0-db-0"]


async def test_a_dead_node_s_member_is_rebuilt_only_if_it_opted_in(stage):
    api, storage = stage.api, stage.cluster.storage
    apart = {"topologyKey": "kubernetes.io/hostname"}
    async with csi.CsiDriver(api, lateness=0.2).running() as topolvm:
        await topolvm.install()
        pools = {name: await topolvm.add_pool([name], 100 * GIB) for name in ("a", "b")}
        for name, annotations in {"willing": {"rebuild": "true"}, "silent": {}}.items():
            term = {**apart, "labelSelector": {"matchLabels": {"app": name}}}
            affinity = {
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
            }
            claims = [objects.claim("d", "60Gi" if annotations else "10Gi", "lvm")]
            await api.create(
                objects.stateful_set(name, 2, claims, annotations=annotations, affinity=affinity),
                objects.budget(name, maxUnavailable=1),
            )
        await storage.add_storage_node("a", HDD=50 * GIB)
        await storage.add_storage_node("b", HDD=50 * GIB)
        await stage.members("queue", [["a", "b"]])
        pods = await stage.settled()
        dead, alive = sorted(pools, key=lambda node: node != pods["queue-0"])
        await topolvm.add_pool(["spare"], 100 * GIB)
        willing, silent = (
            next(p for p, n in pods.items() if n == dead and p.startswith(app))
            for app in ("willing", "silent")
        )
        await api.patch("Node", f"{dead}/status", {"status": DEAD})
        for name in (willing, silent, "queue-0"):  # As the node controller would.
            await api.patch("Pod", f"{name}/status", {"status": DEAD})
        untouched = [
            await api.get("Pod", silent),
            await api.get("PersistentVolumeClaim", f"d-{silent}"),
        ]
        old = (await api.get("PersistentVolumeClaim", f"d-{willing}"))["spec"]["volumeName"]

        await stage.killed_at_every_write("recover", dead, "--node-is-gone")
        after = {
            p["metadata"]["name"]: p["spec"]["nodeName"]
            for p in await api.items("Pod")
            if is_ready(p)
        }
        assert (after[willing], after["queue-0"]) == ("spare", alive)
        assert [
            await api.get("Pod", silent),
            await api.get("PersistentVolumeClaim", f"d-{silent}"),
        ] == untouched
        assert old in pools[dead].volumes
        assert (await api.get("PersistentVolume", old))["spec"][
            "persistentVolumeReclaimPolicy"
        ] == "Retain"
        assert topolvm.failed == []
        await stage.assert_nothing_was_harmed()


async def test_a_rebalance_empties_a_full_pool_and_lets_a_waiting_pod_run(stage):
    api = stage.api
    await stage.add_nodes(full=(100, "4"))
    await stage.members("web", [[]], gib=[], cpu="3")
    await stage.members("db", [["full"]], gib=[30])
    await stage.cluster.storage.add_volume("pinned", 65 * GIB, ["full"])
    await stage.settled()
    await stage.add_nodes(empty=(60, "4"))
    await api.create(objects.pod("waiting", "pinned", cpu="2"))
    await stage.cluster.attempted(["waiting"])
    plan = await stage.command("rebalance")
    assert [step["action"] for step in plan["steps"]] == ["make-room", "migrate"]

    await stage.killed_at_every_write("rebalance")
    assert await stage.settled() == {"web-0": "empty", "db-0": "empty"}
    assert (await api.get("Pod", "waiting"))["spec"]["nodeName"] == "full"
    assert (await stage.command("rebalance"))["steps"] == []
    await stage.assert_nothing_was_harmed()
