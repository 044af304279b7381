"""doctor's checks of stranded pods, stuck claims and operations, and newer installations."""

from unittest.mock import AsyncMock

import msgspec
import pytest

from extender.advice.doctor import claims, moves, stranded
from extender.advice.installations import OUR_LABEL, File, Installation
from extender.cli.inspection import _serving
from extender.cli.installed_settings import installed_settings
from extender.cli.main import build_parser
from extender.errors import CommandError
from extender.kube.fields import Fields
from extender.kube.resources import LEASES
from extender.moves import lock
from extender.pods.volumes.move_records import MOVES, Step, StepVolume
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, merged
from tests.support.advice import inspection_of
from tests.support.csi import CsiWorld

NOT_READY = {"conditions": [{"type": "Ready", "status": "False"}]}
MIGRATIONS = "/apis/hwameistor.io/v1alpha1/localvolumemigrates"


async def found(world, check):
    """`check` is a function, or the name of a driver's check."""
    inspection = inspection_of(world)
    await inspection.fill()
    drivers = inspection.service.volumes.drivers
    sources = [check(inspection)] if callable(check) else [d.checks().get(check) for d in drivers]
    return [(f.level, f.message) for each in filter(None, sources) async for f in each]


async def test_only_pods_that_cannot_do_without_a_dead_node_are_stranded(world):
    world.bound("single", ["a"])
    world.bound("running", ["a", "c"], published="a")
    world.bound("mirror", ["a", "c"])
    world.bound("attached", ["a", "c"], published="a")
    world.bound("lost", ["b"])
    for name in ("single", "mirror", "attached", "lost"):
        world.pod(name, name)
        world.patch(
            "Pod",
            name,
            status={"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]},
        )
    world.pod("running", "running", nodeName="a")
    world.pod("stateless", nodeName="a")
    assert await found(world, stranded.on_dead_nodes) == []
    world.patch("Node", "a", status=NOT_READY)
    world.delete("Node", "b")
    pods = "default/attached, default/running, default/single"
    assert await found(world, stranded.on_dead_nodes) == [
        ("failure", f"node a is NotReady, and has the data of 3 stranded pods: {pods}"),
        ("failure", "node b is gone, and has the data of 1 stranded pod: default/lost"),
    ]


@pytest.mark.parametrize(
    ("status", "minutes", "level", "words"),
    [
        ({"message": "invalid target node"}, 0, "failure", "says: invalid target node"),
        ({"message": "Volume is still in use"}, 0, "failure", "is rejected"),
        ({}, 2, "failure", "has not been taken up"),
        ({"state": "AddReplica", "message": "Failed to x"}, 0, "failure", "stuck in AddReplica"),
        ({"state": "SyncReplica", "targetNode": "z"}, 0, "failure", "node z is gone"),
        ({"state": "PruneReplica", "message": "Pruning"}, 90, "warning", "after 90 minutes"),
        ({"state": "AddReplica", "message": "In progress: not found"}, 5, None, ""),
        ({"state": "Completed", "message": "Failed once"}, 90, None, ""),
        ({}, 0, None, ""),
    ],
)
async def test_migrations(world, status, minutes, level, words):
    async def now():
        return 86400 + minutes * 60

    metadata = {"name": "m", "creationTimestamp": "1970-01-02T00:00:00Z"}
    migration = {"metadata": metadata, "spec": {"volumeName": "v", "sourceNode": "a"}}
    world.client.objects[MIGRATIONS] = {"items": [migration | {"status": status}]}
    world.client.time = now
    findings = await found(world, "stuck migrations")
    assert [(each, words in message) for each, message in findings] == [(level, True)] * bool(level)


def grow(world, claim, gib, **status):
    spec = {"resources": {"requests": {"storage": f"{gib}Gi"}}}
    world.patch("PersistentVolumeClaim", claim, spec=spec, status=status)


@pytest.mark.parametrize("driver", ["hwameistor", "csi"])
async def test_expansions(world, driver):
    if driver == "csi":
        world = CsiWorld()
        world.provision("data", "a", 60)
        world.publish("a", 40)
    else:
        world.bound("data", ["a"], 60)
        world.node("a", 100, **{"lv-data": 60})
    grow(world, "data", 100)
    assert await found(world, claims.expansions) == []
    grow(world, "data", 900)
    ((_, message),) = await found(world, claims.expansions)
    assert message.startswith("claim default/data cannot grow from 60Gi to 900Gi")
    assert message.endswith("pool of a is short of 800Gi")
    grow(world, "data", 70, conditions=[{"type": "ControllerResizeError", "message": "no way"}])
    assert (await found(world, claims.expansions))[0][1].endswith("to 70Gi: no way")


async def test_a_mirror_that_grew_on_one_node_only(world):
    world.bound("data", ["a", "b"], 60)
    world.node("b", 50, **{"lv-data": 40})
    for node, gib in (("a", 60), ("b", 40)):
        status = {"status": {"allocatedCapacityBytes": gib * GIB}}
        world.add(merged(objects.replica("lv-data", node), status))
    ((_, message),) = await found(world, "expansions")
    assert message.endswith("replica on b has 40Gi, and the pool there is short of 10Gi")


async def test_a_populator_s_helper_away_from_its_snapshot(world):
    world.bound("source", ["a"])
    world.snapshot("nightly", "source", ["a"])
    world.claim("prime-1", 1, dataSource=objects.snapshot_source("nightly"))
    world.select("prime-1", "a")
    assert await found(world, claims.away_from_source) == []
    world.select("prime-1", "b")
    ((_, message),) = await found(world, claims.away_from_source)
    assert "helper, is stuck: its selected node is b, but its snapshot is on a" in message


async def test_immediate_binding_is_wrong_only_for_local_volumes(world):
    immediate = {"volumeBindingMode": "Immediate"}
    for name, driver in (
        ("lvm", "topolvm.io"),
        ("ebs", "ebs.csi.aws.com"),
        ("dir", "rancher.io/local-path"),
    ):
        world.add(csi.csi_class(name, driver) | immediate)
    world.add(csi.csi_class("static", "kubernetes.io/no-provisioner") | immediate)
    world.add(csi.local_persistent_volume("pv", GIB, "static", {"kubernetes.io/hostname": "a"}))
    findings = await found(world, "storage classes") + await found(world, claims.static_classes)
    assert [(level, message.split()[1]) for level, message in findings] == [
        ("failure", "lvm"),
        ("warning", "dir"),
        ("warning", "static"),
    ]


def installation(version, flags=(), environment=None, settings=""):
    annotations = {"scheduling.extender/manifests-version": version}
    deployment = {
        "metadata": {"namespace": "ns", "name": "x", "labels": dict([OUR_LABEL])},
        "spec": {"template": {"metadata": {"annotations": annotations}}},
    }
    file = File("annotation", settings)
    return Installation(Fields(deployment), flags, environment or {}, file, "image", "", "", File())


NEW_SETTINGS = {
    "flags": ["--later=1", "--tls-cert-file=c", "--tls-key-file=k"],
    "environment": {"EXTENDER_SOONER": "1"},
    "settings": "headroom: 10%\nfuture: {a: 1}\n",
}


def test_a_newer_installation_s_own_settings_are_skipped_and_the_rest_apply():
    newer = installation("9.0.0", **NEW_SETTINGS | {"settings": "headroom: 10%\nholdTimeout: auto"})
    settings, skipped = installed_settings(newer, {}, {})
    assert (settings.headroom, bool(settings.tls_cert_file)) == ((10, 0), True)
    assert len(skipped) == 3
    assert (_serving(newer).fault, _serving(newer).skipped) == ("", tuple(skipped))


def test_the_same_settings_are_a_fault_of_an_older_installation():
    older = installation("0.1.0", **NEW_SETTINGS)
    assert "unknown flag --later" in _serving(older).fault
    assert len(installed_settings(older, {}, {})[1]) == 3
    with pytest.raises(CommandError, match="headroom in annotation is 'lots'"):
        installed_settings(installation("0.1.0", settings="headroom: lots"), {}, {})


def test_the_user_s_own_misspelt_variable_is_still_refused():
    with pytest.raises(CommandError, match="did you mean EXTENDER_HEADROOM"):
        installed_settings(installation("9.0.0"), {}, {"EXTENDER_HEADROM": "1"})


async def test_an_unfinished_plan_is_reported_once_with_the_command_that_cancels_it(world):
    for name in ("data", "wal"):
        world.bound(name, ["a"], 10)
    assert await found(world, moves.unfinished) == []
    volumes = tuple(
        StepVolume(f"pv-{name}", f"default/{name}", "uid", f"lv-{name}", 10 * GIB, "pool")
        for name in ("data", "wal")
    )
    steps = [Step(command, "migrate", "a", "b", (), volumes) for command in ("drain", "rebalance")]
    for each in volumes:
        recorded = {"annotations": {MOVES: msgspec.json.encode(steps).decode()}}
        world.patch("PersistentVolume", each.volume, metadata=recorded)
    inspection = inspection_of(world)
    await inspection.fill()
    drain, rebalance = [each async for each in moves.unfinished(inspection)]
    assert "1 unfinished step, for which up to 20Gi stays reserved on b." in drain.message
    assert (drain.fix, drain.level) == ("extender drain a --cancel", "warning")
    assert rebalance.fix == "extender rebalance --cancel"
    for each in (drain, rebalance):
        assert build_parser().parse_args(each.fix.split()[1:]).cancel

    holder = {"holderIdentity": "`extender drain a` on x", "renewTime": "1970-01-02T00:00:00.5Z"}
    world.client.objects[LEASES.path(f"{lock.NAMESPACE}/{lock.NAME}")] = {"spec": holder}
    for seconds, reported in ((5, [rebalance]), (600, [drain, rebalance])):
        world.client.time = AsyncMock(return_value=86400 + seconds)
        assert [each async for each in moves.unfinished(inspection)] == reported
