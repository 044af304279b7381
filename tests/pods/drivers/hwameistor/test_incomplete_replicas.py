"""A migration adds its target to the volume before it copies, and an abort undoes nothing."""

import msgspec
import pytest

from extender.pods.framework.plugin import BindError
from extender.pods.volumes.move_records import MOVES, Step, StepVolume
from extender.sandbox import objects
from extender.sandbox.objects import GIB, MIGRATE_STATE
from tests.support.advice import by_pod

INCOMPLETE = "a migration did not finish, so the replica of its volume there may be incomplete"


def aborted(world, annotation=None, **options):
    """Claim `data` was being copied from a to b. Both replicas report Ready and synced."""
    world.nodes()
    world.bound("data", ["a"], **options)
    added = objects.migration_target_added("lv-data", GIB, "a", "b")
    annotations = {MIGRATE_STATE: annotation}
    world.patch("LocalVolume", "lv-data", **added, metadata={"annotations": annotations})
    world.add(objects.replica("lv-data", "a"), objects.replica("lv-data", "b"))


def migrated_again(world):
    """Another migration moved it from a to c, which leaves the partial copy first in the list."""
    replicas = [{"id": 2, "hostname": "b"}, {"id": 3, "hostname": "c"}]
    world.patch("LocalVolume", "lv-data", spec={"config": {"replicas": replicas}})


async def findings(world):
    return [each async for each in world.hwameistor.checks()["migrations"]]


@pytest.mark.parametrize(
    ("annotation", "expected"), [("migrateStarted", []), (None, ["a"]), ("migrateCompleted", ["a"])]
)
def test_the_copy_never_passes(world, annotation, expected):
    aborted(world, annotation)
    assert world.passing("data") == expected


def test_the_copy_does_not_pass_even_where_it_is_attached(world):
    aborted(world, published="b")
    assert world.reason("data", nodes=["b"]).endswith(INCOMPLETE)
    assert world.passing("data") == []


def test_no_replica_passes_once_the_original_is_gone(world):
    aborted(world, "migrateCompleted")
    migrated_again(world)
    assert world.reason("data", nodes=["b", "c"]).endswith(INCOMPLETE)


async def test_bind_refuses_the_copy(world):
    aborted(world)
    pod = world.pod("p", "data")
    with pytest.raises(BindError, match="may be incomplete"):
        await world.service.binder.bind(pod.key, pod.uid, "b")
    assert world.client.created == []


async def test_a_refused_pod_is_woken_when_the_migration_prunes_the_source(world):
    aborted(world)
    await world.pipeline.filter(world.pod("p", "data"), ["b"])
    world.add(objects.local_volume("lv-data", GIB, ["b"]))
    assert await world.woken() == ["p"]


@pytest.mark.parametrize("source", [objects.clone_source("data"), objects.snapshot_source("snap")])
def test_it_is_not_cloned_or_restored(world, source):
    aborted(world)
    world.snapshot("snap", "data", ["a"])
    world.claim("copy", 1, dataSource=source)
    assert "has a replica that may be incomplete" in world.reason("copy")


@pytest.mark.parametrize("source", [objects.clone_source("data"), objects.snapshot_source("snap")])
def test_a_source_that_migrates_with_its_group_is_not_copied(world, source):
    world.nodes()
    world.bound("data", ["a"], group="g")
    world.bound("sibling", ["a"], group="g", migrating=True)
    world.snapshot("snap", "data", ["a"])
    world.claim("copy", 1, dataSource=source)
    assert "LocalVolumeGroup g is migrating" in world.reason("copy")


@pytest.mark.parametrize("annotation", ["migrateStarted", None])
async def test_drain_and_explain_do_not_send_the_pod_to_the_copy(world, annotation):
    aborted(world, annotation)
    world.add(*map(objects.node, "abc"), objects.pod("db", "data", nodeName="a"))
    assert (await by_pod(world, "drain", "a"))["db"]["outcome"] == "nowhere"
    world.delete("Pod", "db")
    world.patch("Node", "a", spec={"unschedulable": True})
    world.pod("next", "data")
    assert not (await by_pod(world, "explain", "next"))["next"]["canRun"]


@pytest.mark.parametrize(
    "status", [{"state": "NotReady"}, {"state": "Ready", "replicas": ["lv-data-a"]}]
)
async def test_a_mirror_that_is_named_but_not_yet_created_does_not_pass(world, status):
    world.nodes()
    world.bound("data", ["a", "b"])
    world.patch("LocalVolume", "lv-data", status=status)
    world.add(objects.replica("lv-data", "a"))
    assert world.passing("data") == ["a"]
    await world.pipeline.filter(world.pod("p", "data"), ["b"])
    world.add(objects.replica("lv-data", "b"))
    assert await world.woken() == ["p"]


def test_a_replica_that_cannot_be_read_does_not_pass(world):
    world.nodes()
    world.bound("data", ["a", "b"])
    world.add(objects.replica("lv-data", "a"), objects.replica("lv-data", "b", synced="no"))
    assert world.passing("data") == ["a"]


@pytest.mark.parametrize("annotation", ["migrateStarted", None])
async def test_doctor_drops_the_copy_and_keeps_the_original(world, annotation):
    aborted(world, annotation)
    (finding,) = await findings(world)
    assert "Only the one on a is known to be complete" in finding.message
    assert '{"op":"remove","path":"/spec/config/replicas/1"}' in finding.fix
    assert '{"op":"remove","path":"/spec/config/replicas/0"}' not in finding.fix


@pytest.mark.parametrize("published", ["", "b"])
async def test_doctor_s_fix_deletes_nothing_when_either_replica_may_have_data(world, published):
    aborted(world, published=published)
    if not published:
        migrated_again(world)
    (finding,) = await findings(world)
    assert "compare their files" in finding.message
    assert finding.fix.startswith("kubectl get ")


@pytest.mark.parametrize(
    ("started", "copied", "expected"),
    [(True, False, ""), (False, False, "was aborted or is gone"), (True, True, "did not finish")],
)
async def test_the_mark_of_an_interrupted_drain_is_no_abort(world, started, copied, expected):
    world.nodes()
    world.bound("data", ["a"], migrating=True)
    if copied:
        world.patch(
            "LocalVolume", "lv-data", **objects.migration_target_added("lv-data", GIB, *"ab")
        )
    volumes = (StepVolume("pv-data", "default/data", "uid", "lv-data", GIB),)
    step = Step("drain", "migrate", "a", "b", volumes=volumes, started=started)
    record = {MOVES: msgspec.json.encode([step]).decode()}
    world.patch("PersistentVolume", "pv-data", metadata={"annotations": record})
    assert [expected in each.message for each in await findings(world)] == [True] * bool(expected)
