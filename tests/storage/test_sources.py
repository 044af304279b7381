import pytest

from extender.sandbox import objects
from extender.sandbox.objects import clone_source, merged, snapshot_source
from tests.support.world import NODES


@pytest.fixture
def world(world):
    world.node("a", 20)
    world.nodes(100, ["b", "c"])
    world.bound("origin", ["a"])
    world.snapshot("nightly", "origin", ["a"])
    world.claim("restore", 1, dataSource=snapshot_source("nightly"))
    world.claim("clone", 1, dataSource=clone_source("origin"))
    return world


@pytest.mark.parametrize(
    ("claim", "reason"),
    [
        ("restore", "node(s) refused claim restore: its snapshot default/nightly is not there"),
        ("clone", "node(s) refused claim clone: its clone source default/origin is not there"),
    ],
)
def test_it_goes_to_its_source_though_other_nodes_are_emptier(world, claim, reason):
    result = world.judge(claim)
    assert (result.passed, result.refused) == (["a"], {"b": reason, "c": reason})


@pytest.mark.parametrize(
    ("kind", "name", "changes"),
    [
        ("VolumeSnapshot", "nightly", {"status": {"readyToUse": False}}),
        ("VolumeSnapshot", "nightly", {"status": None}),
        ("VolumeSnapshot", "nightly", {"status": {"boundVolumeSnapshotContentName": None}}),
        ("LocalVolumeSnapshot", "snapcontent-nightly", {"status": {"state": "Creating"}}),
    ],
)
def test_a_restore_waits_for_its_snapshot(world, kind, name, changes):
    world.patch(kind, name, **changes)
    assert "its snapshot default/nightly is not ready" in world.reason("restore")


@pytest.mark.parametrize(
    ("kind", "name", "changes", "words"),
    [
        ("LocalVolume", "lv-origin", {"status": {"state": "NotReady"}}, "is not ready"),
        ("PersistentVolumeClaim", "origin", {"spec": {"volumeName": None}}, "is not ready"),
        ("PersistentVolume", "pv-origin", {"spec": {"csi": {"driver": "nfs"}}}, "is not a lvm"),
        (
            "LocalVolume",
            "lv-origin",
            {"metadata": {"annotations": {objects.MIGRATE_STATE: "migrateStarted"}}},
            "is migrating",
        ),
    ],
)
def test_a_clone_waits_for_its_source(world, kind, name, changes, words):
    world.patch(kind, name, **changes)
    assert f"its clone source default/origin {words}" in world.reason("clone")


@pytest.mark.parametrize(
    ("claim", "kind", "name", "words"),
    [
        ("restore", "VolumeSnapshot", "nightly", "does not exist"),
        ("restore", "LocalVolumeSnapshot", "snapcontent-nightly", "has no LocalVolumeSnapshot"),
        ("clone", "PersistentVolumeClaim", "origin", "does not exist"),
        ("clone", "LocalVolume", "lv-origin", "LocalVolume lv-origin is not Ready"),
    ],
)
def test_a_missing_source_is_named(world, claim, kind, name, words):
    world.delete(kind, name)
    assert words in world.reason(claim)


def test_the_source_node_must_also_have_room(world):
    world.claim("large", 30, dataSource=snapshot_source("nightly"))
    result = world.judge("large")
    assert result.passed == []
    assert "not enough free space" in result.refused["a"]


@pytest.mark.parametrize("source", [snapshot_source("nightly"), clone_source("origin")])
def test_a_source_ref_reaches_another_namespace(world, source):
    elsewhere = {"metadata": {"namespace": "other"}}
    reference = {**source, "namespace": "default"}
    world.add(
        merged(objects.claim("near", "1Gi", dataSourceRef=source), elsewhere),
        merged(objects.claim("far", "1Gi", dataSourceRef=reference), elsewhere),
    )
    assert "does not exist" in world.reason(pod=world.pod_in("other", "near"))
    assert world.passing(pod=world.pod_in("other", "far")) == ["a"]


@pytest.mark.parametrize("kind", ["VolumeSnapshot", "PersistentVolumeClaim", "Backup"])
def test_a_source_from_another_api_group_is_not_ours_to_follow(world, kind):
    world.claim("filled", 1, dataSourceRef={"apiGroup": "example.com", "kind": kind, "name": "x"})
    assert world.passing("filled") == NODES


def test_a_finished_restore_no_longer_needs_its_snapshot(world):
    world.bound("done", ["b"])
    world.patch("PersistentVolumeClaim", "done", spec={"dataSource": snapshot_source("deleted")})
    assert world.passing("done") == ["b"]
