"""drain, recover and rebalance, carried out with the real scheduler and controller manager."""

import asyncio
import contextlib
import io
import re
from dataclasses import dataclass
from importlib import import_module
from random import Random

import orjson
import pytest

from extender.advice.inspection import Progress
from extender.cli.inspection import _inspection
from extender.cli.main import build_parser
from extender.errors import CommandError
from extender.kube.client import KubeClient
from extender.pods.volumes.move_records import MOVES
from extender.sandbox import csi, objects
from extender.sandbox.kubelets import Kubelets, is_ready
from extender.sandbox.migrations import Evictor, Migrator, replica_nodes
from extender.sandbox.objects import GIB, MIGRATE_STATE
from extender.sandbox.process import Process
from tests.support.marks import slow
from tests.support.moves import DEAD
from tests.support.waiting import eventually


class Killed(BaseException):
    """Nothing in the command handles it, so the command ends as if by SIGKILL."""


@dataclass
class Stage:
    cluster: object
    migrator: Migrator
    most_down: dict
    """By workload: how many of the members that had been Ready were down at once."""

    @property
    def api(self):
        return self.cluster.api

    async def members(self, name, homes, gib=(10,), **options):
        """A StatefulSet with a budget of one, and its volumes on these nodes."""
        claims = [objects.claim(f"v{at}", size * GIB) for at, size in enumerate(gib)]
        for ordinal, nodes in enumerate(homes):
            for at, size in enumerate(gib):
                await self.cluster.storage.add_volume(f"v{at}-{name}-{ordinal}", size * GIB, nodes)
        await self.api.create(
            objects.stateful_set(name, len(homes), claims, **options),
            objects.budget(name, maxUnavailable=1),
        )

    async def settled(self):
        """Each pod's node, once every StatefulSet is whole."""

        async def whole():
            wanted = sum(each["spec"]["replicas"] for each in await self.api.items("StatefulSet"))
            pods = [p for p in await self.api.items("Pod") if p["metadata"].get("ownerReferences")]
            nodes = {p["metadata"]["name"]: p["spec"]["nodeName"] for p in pods if is_ready(p)}
            return len(nodes) == wanted and nodes

        return await eventually(whole, "every member to be Ready")

    async def homes(self):
        volumes = await self.api.items("LocalVolume")
        return {v["metadata"]["name"].removeprefix("volume-"): replica_nodes(v) for v in volumes}

    async def records(self):
        volumes = await self.api.items("PersistentVolume")
        return [
            v["metadata"]["name"] for v in volumes if MOVES in v["metadata"].get("annotations", {})
        ]

    async def command(self, *words):
        """In this process, so that it can be stopped at an exact write."""
        flags = ["--timeout=60", f"--kubeconfig={self.cluster.plane.kubeconfig}", "-o", "json"]
        arguments = build_parser().parse_args([words[0], *flags, *words[1:]])
        async with _inspection(arguments, Progress()) as inspection:
            show = await import_module(arguments.module).run(arguments, inspection)
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            show()
        return orjson.loads(printed.getvalue())

    async def killed_at_every_write(self, *words):
        """Kills the command after each write that is new, and the extender too at the first few
        that stop a pod or move data. Runs it again until it finishes. Returns those writes."""
        real, seen, restarts = KubeClient._call, [], 2

        async def call(client, method, path, **options):
            reply = await real(client, method, path, **options)
            body = re.sub(r"'resourceVersion': '\d+'", "", str(options.get("body")))
            if (
                method != "GET"
                and not re.search(r"\['All|=All", body + path)
                and (write := (method, path, body)) not in seen
            ):
                seen.append(write)
                raise Killed
            return reply

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(KubeClient, "_call", call)
            while True:
                with contextlib.suppress(Killed):
                    assert (await self.command(*words, "--execute"))["executed"]
                    return seen
                if seen[-1][0] != "PATCH" and (restarts := restarts - 1) >= 0:
                    await self.cluster.restart_extender()

    async def assert_nothing_was_harmed(self):
        assert (self.migrator.lost, self.cluster.storage.overfills) == ([], [])
        assert max(self.most_down.values()) <= 1
        assert await self.records() == []
        assert [len(m["spec"]["targetNodesSuggested"]) for m in self.migrator.seen] == [1] * len(
            self.migrator.seen
        )
        assert "migrateStarted" not in str(
            [v["metadata"].get("annotations") for v in await self.api.items("LocalVolume")]
        )


@pytest.fixture
async def stage(cluster):
    api, plane, most_down = cluster.api, cluster.plane, {}
    program = plane.programs / "kube-controller-manager"
    flags = [f"--kubeconfig={plane.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
    manager = Process(
        program.name, [program, *flags, "--controllers=statefulset,disruption"], plane.folder
    )
    plane.processes.append(manager)
    manager.start()
    await cluster.start("--startup-quiet=0")

    async def count_members():
        up = {}
        async for change, pod in api.watch("Pod"):
            app, name = pod["metadata"].get("labels", {}).get("app"), pod["metadata"]["name"]
            ready = change != "DELETED" and is_ready(pod)
            if app and (ready or name in up.get(app, {})):
                up.setdefault(app, {})[name] = ready
                most_down[app] = max(most_down.get(app, 0), [*up[app].values()].count(False))

    counting = asyncio.create_task(count_members())
    async with (
        Kubelets(api).running(),
        Evictor(api).running(),
        Migrator(api, cluster.storage).running() as migrator,
    ):
        yield Stage(cluster, migrator, most_down)
    counting.cancel()


async def add_nodes(stage, **nodes):
    for name, (gib, cpu) in nodes.items():
        await stage.cluster.storage.add_node(name, objects.node(name, cpu), HDD=gib * GIB)


async def test_a_node_is_emptied_while_new_claims_keep_arriving(stage, run):
    api, storage = stage.api, stage.cluster.storage
    await add_nodes(stage, old=(100, "8"), b=(60, "5"), c=(60, "5"), roomy=(150, "1"))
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


@pytest.mark.parametrize("seed", [0, *slow(1)])
async def test_a_plan_is_carried_out_as_printed_wherever_it_is_killed(stage, seed):
    random = Random(seed)
    others = {f"n{at}": (random.choice([100, 150, 200]), random.choice("468")) for at in range(3)}
    await add_nodes(stage, old=(100, "8"), **others)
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

    assert len(await stage.killed_at_every_write("drain", "old")) > 10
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
    await add_nodes(stage, old=(100, "8"), new=(100, "8"))
    await stage.members("db", [["old"], ["new"]])
    await stage.settled()

    async def db_1_is_ready(status):
        conditions = [{"type": "Ready", "status": status}]
        await api.patch("Pod", "db-1/status", {"status": {"conditions": conditions}})

    async def drain_stops_with(words):
        """On a busy machine an earlier wait can run out first, and the next run goes on from it."""

        async def stops():
            with pytest.raises(CommandError) as stop:
                await stage.command("drain", "old", "--execute", "--timeout=1")
            return re.search(words, str(stop.value))

        await eventually(stops, f"the drain to stop with {words}")

    await db_1_is_ready("False")
    await drain_stops_with("only 1 of the 2 members")
    assert is_ready(await api.get("Pod", "db-0"))
    assert "Reserved: stop default/db-0" in str((await stage.command("rebalance"))["notes"])
    assert len((await stage.command("drain", "old", "--cancel"))["cancelled"]) == 1
    assert await stage.records() == []
    await db_1_is_ready("True")

    stage.migrator.copying = False
    await drain_stops_with(r"is at SyncReplica: waiting for the copy.*Do not abort")
    with pytest.raises(CommandError, match="nothing was cancelled"):
        await stage.command("drain", "old", "--cancel")
    await api.patch("LocalVolumeMigrate", "extender-volume-v0-db-0", {"spec": {"abort": True}})
    stage.migrator.copying = True
    for _ in range(2):
        await drain_stops_with("Do not migrate it again")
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
    await add_nodes(stage, full=(100, "4"))
    await stage.members("web", [[]], gib=[], cpu="3")
    await stage.members("db", [["full"]], gib=[30])
    await stage.cluster.storage.add_volume("pinned", 65 * GIB, ["full"])
    await stage.settled()
    await add_nodes(stage, empty=(60, "4"))
    await api.create(objects.pod("waiting", "pinned", cpu="2"))
    await stage.cluster.attempted(["waiting"])
    plan = await stage.command("rebalance")
    assert [step["action"] for step in plan["steps"]] == ["make-room", "migrate"]

    await stage.killed_at_every_write("rebalance")
    assert await stage.settled() == {"web-0": "empty", "db-0": "empty"}
    assert (await api.get("Pod", "waiting"))["spec"]["nodeName"] == "full"
    assert (await stage.command("rebalance"))["steps"] == []
    await stage.assert_nothing_was_harmed()
