"""What drain and recover do when the cluster changes under them, or a second command starts."""

import asyncio
import contextlib
import signal
import sys
from pathlib import Path
from subprocess import DEVNULL

import pytest
import yaml

from extender.errors import CommandError
from extender.kube.client import ApiError, KubeClient
from extender.moves import lock
from extender.sandbox import crds, objects
from extender.sandbox.kubelets import is_ready
from extender.sandbox.migrations import Migrator
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.provisioner import Provisioner
from tests.support.move_stage import in_process, staged
from tests.support.waiting import eventually

UPSTREAM = Path(__file__).parents[3] / "shared" / "upstream"
CLAIM = "PersistentVolumeClaim"
RECOVER = ("recover", "old", "--node-is-gone")
WILLING = {"rebuild": "true"}


@pytest.fixture
async def stage(cluster):
    async with staged(cluster) as stage:
        yield stage


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
async def test_a_second_command_is_refused_until_the_first_has_ended(stage, ending):
    await stage.add_nodes(a=(100, "8"), b=(100, "8"), c=(300, "8"))
    await stage.members("db", [["a"], ["b"]])
    await stage.settled()
    stage.migrator.copying = False
    words = ("drain", "a", "--execute", f"--kubeconfig={stage.cluster.plane.kubeconfig}")
    first = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "extender", *words, stdout=DEVNULL, stderr=DEVNULL
    )
    try:
        await eventually(lambda: stage.migrator.seen, "the first migration")
        for words in (("drain", "b", "--execute"), ("drain", "a", "--cancel")):
            with pytest.raises(CommandError, match=f"`extender drain a` on .* {first.pid},"):
                await stage.command(*words)
        assert (await stage.api.get("Node", "b"))["spec"] == {}
        assert (await stage.command("drain", "b"))["steps"]
    finally:
        first.send_signal(ending)
        await first.wait()
    lease = await stage.api.get("Lease", lock.NAME, lock.NAMESPACE)
    assert ("holderIdentity" in lease["spec"]) == (ending == signal.SIGKILL)

    await stage.stops_with("extender-volume-v0-db-0 has not finished", "drain", "b")
    stage.migrator.copying = True
    for node in "ab":
        assert len((await stage.command("drain", node, "--execute"))["done"]) == 1
    assert await stage.settled() == {"db-0": "c", "db-1": "c"}
    await stage.assert_nothing_was_harmed()


async def test_a_target_dies_before_the_copy_and_another_during_it(stage):
    await stage.add_nodes(old=(100, "8"), first=(300, "8"), second=(200, "8"), other=(20, "8"))
    await stage.members("db", [["old"], ["other"]], gib=[15], annotations=WILLING)
    await stage.settled()
    await stage.killed_after("/eviction ", "drain", "old")
    await stage.set_ready("Node", "first", False)

    stage.migrator.copying = False
    await stage.killed_after("POST .*/localvolumemigrates", "drain", "old")
    await eventually(lambda: stage.cluster.storage.pools["second"]["HDD"].volumes, "the replica")
    assert [m["spec"]["targetNodesSuggested"] for m in stage.migrator.seen] == [["second"]]
    await stage.set_ready("Node", "second", False)
    stage.migrator.copying = True
    await stage.stops_with("SyncReplica.*node second is not Ready", "drain", "old")

    await stage.set_ready("Node", "first", True)  # There is room for a rebuild.
    recovery = await stage.command("recover", "second", "--node-is-gone", "--execute")
    assert (recovery["done"], "its data is on old" in str(recovery["pods"])) == ([], True)

    await stage.set_ready("Node", "second", True)
    assert (await stage.command("recover", "second", "--cancel"))["uncordoned"] == ["second"]
    await stage.command("drain", "old", "--execute")
    assert (await stage.settled())["db-0"] == "second"
    await stage.assert_nothing_was_harmed()


async def test_a_member_that_the_cordon_keeps_down_does_not_block_the_drain(stage):
    await stage.add_nodes(old=(100, "8"), new=(100, "8"))
    await stage.members("db", [["old"], ["old"]])
    await stage.settled()
    await stage.killed_after("POST .*/localvolumemigrates", "drain", "old")
    await stage.api.delete("Pod", "db-1")
    await stage.command("drain", "old", "--execute")
    assert await stage.settled() == {"db-0": "new", "db-1": "new"}


async def test_no_claim_is_deleted_once_a_rebuild_has_stopped_being_safe(stage, monkeypatch):
    api = stage.api
    await stage.add_nodes(old=(100, "8"), peer=(21, "8"), new=(100, "8"))
    await stage.members("db", [["old"], ["peer"]], gib=[10, 10], annotations=WILLING)
    await stage.settled()

    async def claims():
        found = [(await api.get(CLAIM, f"v{at}-db-0"))["metadata"] for at in range(2)]
        return [(each["uid"], "deletionTimestamp" in each) for each in found]

    async def old_is_ready(ready):
        await stage.set_ready("Node", "old", ready)
        await stage.set_ready("Pod", "db-0", ready)

    @contextlib.asynccontextmanager
    async def once_started(change):
        async def act(_method, path, body):
            if path.endswith("volume-v1-db-0") and '"started":true' in body:
                await change()

        async with stage.after_each_write(act):
            yield

    intact = await claims()
    await old_is_ready(False)

    real = KubeClient.merge_patch
    for refused in (True, False):  # Else a webhook undoes it.

        async def patch(client, path, body, refused=refused):
            if not (path.endswith("volume-v1-db-0") and "spec" in body):
                await real(client, path, body)
            elif refused:
                raise ApiError(403, "denied by a policy")

        monkeypatch.setattr(KubeClient, "merge_patch", patch)
        cause = "denied by a policy.*--cancel" if refused else "could not be set to Retain"
        await stage.stops_with(cause, *RECOVER)
        assert await claims() == intact
    monkeypatch.undo()

    async with once_started(lambda: stage.set_ready("Node", "peer", False)):
        await stage.stops_with("no member but default/db-0 is healthy", *RECOVER)
    await stage.set_ready("Node", "peer", True)
    async with once_started(lambda: stage.set_ready("Node", "new", False)):
        await stage.stops_with("node new is not Ready, so claim .* was kept", *RECOVER)
    await stage.set_ready("Node", "new", True)
    async with once_started(lambda: old_is_ready(True)):
        await stage.stops_with("old is Ready again", *RECOVER)
    await stage.stops_with("`extender recover old --cancel` releases", *RECOVER)
    assert await claims() == intact

    # From the first deleted claim on there is no way back, but the pod is not stopped blindly.
    await old_is_ready(False)
    await stage.killed_after("DELETE .*/v1-db-0", *RECOVER)
    await old_is_ready(True)
    await stage.set_ready("Pod", "db-1", False)
    await stage.stops_with("is healthy any more, so it is not stopped", *RECOVER)
    assert is_ready(await api.get("Pod", "db-0"))
    await stage.set_ready("Pod", "db-1", True)
    writes = []

    async def note(*write):
        writes.append(" ".join(write))

    async with stage.after_each_write(note):
        with pytest.raises(CommandError, match="old is Ready"):
            await stage.command(*RECOVER, "--execute")
    assert [each for each in writes if "gracePeriodSeconds" in each or "DELETE" in each] == []
    assert await stage.settled() == {"db-0": "new", "db-1": "peer"}
    assert len(stage.cluster.storage.pools["old"]["HDD"].volumes) == 2
    assert await stage.records() == []


async def test_a_claim_that_is_made_again_under_its_name_is_not_given_up(stage):
    api = stage.api
    await stage.add_nodes(old=(100, "8"), peer=(100, "8"))
    await stage.members("db", [["old"], ["peer"]], annotations=WILLING)
    await stage.settled()
    await stage.set_ready("Node", "old", False)
    await api.create(
        objects.local_volume("restored", 10 * GIB, ["old"]),
        objects.persistent_volume("restored", 10 * GIB),
    )

    async def restore(_method, path, _body):
        if path.endswith("/volume-v0-db-0") and not restored:
            await api.delete(CLAIM, "v0-db-0")
            await api.patch(CLAIM, "v0-db-0", {"metadata": {"finalizers": None}})
            restored.append(await api.create(objects.bound_claim("v0-db-0", 10 * GIB, "restored")))

    restored = []
    async with stage.after_each_write(restore):
        await stage.stops_with("the cluster has changed, so it is not safe to give up", *RECOVER)
    claim = (await api.get(CLAIM, "v0-db-0"))["metadata"]
    assert (claim["uid"], "deletionTimestamp" in claim) == (restored[0]["metadata"]["uid"], False)


async def test_a_rebuilt_member_can_take_a_static_volume(stage):
    api = stage.api
    await stage.add_nodes(old=(1, "8"), peer=(1, "8"), new=(1, "8"))
    static = {"provisioner": "kubernetes.io/no-provisioner", "parameters": {}}
    await api.create(objects.storage_class("static") | static)
    for node, claim in {"old": "d-db-0", "peer": "d-db-1", "new": ""}.items():
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}}
        volume = objects.available_volume(f"disk-{node}", GIB, "static", nodeAffinity=affinity)
        volume["spec"] |= {"csi": None, "local": {"path": "/disk"}}
        if claim:
            volume["status"]["phase"] = "Bound"
            await api.create(objects.bound_claim(claim, GIB, f"disk-{node}", "static"))
        await api.create(volume)
    claims = [objects.claim("d", GIB, "static")]
    await api.create(objects.stateful_set("db", 2, claims, annotations=WILLING))
    await stage.settled()

    async def chosen():
        return (await api.get("PersistentVolume", "disk-new"))["spec"].get("claimRef")

    stage.cluster.scheduler.kill()  # So that the command sees the new claim first.
    await stage.stops_with("pod default/db-0 has no node yet", "drain", "old")
    assert SELECTED_NODE not in (await stage.cluster.annotations())["d-db-0"]
    stage.cluster.start_scheduler()
    assert (await eventually(chosen, "kube-scheduler to choose the volume"))["name"] == "d-db-0"


@pytest.mark.skipif(
    not (UPSTREAM / "moves").is_dir(), reason="no copy of upstream's CRD is at hand"
)
async def test_a_migration_is_valid_under_upstream_s_crds(bare_plane, monkeypatch):
    files = [*UPSTREAM.glob("crds/*.yaml"), *UPSTREAM.glob("moves/*.yaml")]
    definitions = [yaml.safe_load(file.read_text()) for file in files]
    for definition in definitions:
        definition.pop("status", None)
    real = KubeClient._call

    async def strictly(client, method, path, query=None, **options):
        strict = {"fieldValidation": "Strict"} if method in ("POST", "PATCH") else {}
        return await real(client, method, path, query={**(query or {}), **strict}, **options)

    monkeypatch.setattr(KubeClient, "_call", strictly)
    async with bare_plane.api() as api:
        await crds.install(api, [*definitions, crds.definition("LVMNode")])
        await api.create(objects.storage_class("hdd"))
        async with (
            Provisioner(api).running() as storage,
            Migrator(api, storage).running() as migrator,
        ):
            for node in ("old", "new"):
                await storage.add_node(node, HDD=100 * GIB)
            volume = await storage.add_volume("idle", GIB, ["old"], group="g")
            await in_process(bare_plane, "drain", "old", "--execute")
        assert list(storage.pools["new"]["HDD"].volumes) == [volume]
        (spec,) = (each["spec"] for each in migrator.seen)
        assert (spec["targetNodesSuggested"], spec["abort"]) == (["new"], False)
        misspelt = objects.new("LocalVolumeMigrate", "m", spec=spec | {"targetNodes": []})
        with pytest.raises(crds.Rejected, match="unknown field"):
            await api.create(misspelt)
