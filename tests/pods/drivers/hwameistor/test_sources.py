import re

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, clone_source, merged, snapshot_source
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import NODES, World, volume_of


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


@pytest.fixture(params=["restore", "clone"])
def copy(request, world):
    """Makes a claim `copy` of the volume `origin`, by either route."""
    source = snapshot_source("nightly") if request.param == "restore" else clone_source("origin")
    return lambda gib, storage_class="hdd": world.claim(
        "copy", gib, storage_class, dataSource=source
    )


def test_a_copy_must_be_as_large_as_its_source_is_now(world, copy):
    world.bound("origin", ["a"], 5)
    copy(4)
    assert re.search("it requests 4Gi, and .* needs at least 5Gi$", world.reason("copy"))
    copy(5)
    assert world.passing("copy") == ["a"]


@pytest.mark.parametrize("storage_class", ["ssd", "mirrored"])
def test_a_thick_copy_takes_its_source_s_pool_and_replica_count(world, copy, storage_class):
    for name in ("b", "c"):
        world.delete("LocalStorageNode", name)
    world.claim("rival", 10)
    copy(10, storage_class)
    assert world.passing("copy", hold=True) == ["a"]
    assert world.judge("rival").parked
    world.select("copy", "a")
    world.restart(reversed)
    assert "not enough free space" in world.reason("rival", nodes=["a"])


def test_a_source_with_several_replicas_cannot_be_copied(world, copy):
    world.bound("origin", ["a", "b"])
    copy(1)
    assert "has 2 replicas, and the driver copies only volumes with one" in world.reason("copy")


def test_a_thick_restore_needs_its_source_beside_the_snapshot(world):
    world.bound("origin", ["b"])
    assert "lv-origin of its snapshot default/nightly has left" in world.reason("restore")
    world.delete("LocalVolume", "lv-origin")
    assert "no longer exists, and a thick restore needs it" in world.reason("restore")


def test_a_thick_clone_needs_and_keeps_a_gibibyte_more_until_its_node_reports_it(world):
    world.claim("clone", 19, dataSource=clone_source("origin"))
    assert "for 20Gi, of which 1Gi is needed only while" in world.reason("clone", nodes=["a"])
    world.claim("clone", 18, dataSource=clone_source("origin"))
    world.claim("rival", 1)
    assert world.passing("clone") == ["a"]
    world.select("clone", "a")
    world.add(objects.local_volume(volume_of("clone"), 18 * GIB, ["a"]))
    assert world.passing("rival", nodes=["a"]) == []
    world.node("a", 20, **{"lv-origin": 1, volume_of("clone"): 18})
    assert world.passing("rival", nodes=["a"]) == ["a"]


class TestThin:
    @pytest.fixture(autouse=True)
    def _thin_pools(self, world):
        for name in NODES:
            world.add(storage_node(name, {"HDD": Pool(20 * GIB, thin_size=20 * GIB)}))
        world.bound("origin", ["a"], thin=True)
        world.snapshot("nightly", "origin", ["a"], thin=True)

    def test_a_copy_goes_to_its_source_and_needs_no_thick_space(self, world, copy):
        copy(19, "thin")
        assert world.passing("copy") == ["a"]

    def test_the_source_must_be_thin(self, world, copy):
        world.bound("origin", ["a"])
        world.snapshot("nightly", "origin", ["a"])
        copy(1, "thin")
        assert "is thick, and thin StorageClass thin needs a thin one" in world.reason("copy")

    def test_and_in_the_same_pool(self, world, copy):
        world.bound("origin", ["a"], thin=True, pool_class="SSD")
        copy(1, "thin")
        assert "is in the SSD pool, and thin StorageClass thin is not" in world.reason("copy")

    def test_a_restore_follows_the_snapshot_alone(self, world):
        world.snapshot("nightly", "origin", ["b"], 2, thin=True)
        world.bound("origin", ["a"], 9, thin=True)
        world.claim("restore", 1, "thin", dataSource=snapshot_source("nightly"))
        assert "its snapshot default/nightly needs at least 2Gi" in world.reason("restore")
        world.claim("restore", 2, "thin", dataSource=snapshot_source("nightly"))
        assert world.passing("restore") == ["b"]
        world.delete("LocalVolume", "lv-origin")
        assert world.passing("restore") == ["b"]


def test_a_hand_made_content_leads_to_its_snapshot_by_handle(world):
    world.add(objects.snapshot("imported", "origin"))
    world.add(objects.snapshot_content("imported", "snapcontent-nightly"))
    world.claim("restore", 1, dataSource=snapshot_source("imported"))
    assert world.passing("restore") == ["a"]
    world.add(objects.local_snapshot("imported", "lv-origin", GIB, ["b"]))
    assert "has left the snapshot's node" in world.reason("restore"), "the name comes first"


@pytest.mark.parametrize(("thin", "least"), [(False, "10G"), (True, "9540Mi")])
def test_only_a_thin_clone_must_ask_for_the_rounded_size(thin, least):
    world = World()
    world.add(storage_node("a", {"HDD": Pool(100 * GIB, thin_size=50 * GIB)}))
    world.add(
        objects.local_volume("lv", 10**10, ["a"], thin=thin),
        objects.persistent_volume("lv", 10**10),
        objects.bound_claim("origin", 10**10, "lv"),
    )
    storage_class, source = "thin" if thin else "hdd", objects.clone_source("origin")
    world.add(objects.claim("copy", "9G", storage_class, dataSource=source))
    assert world.reason("copy").endswith(f"needs at least {least}")
    world.add(objects.claim("copy", least, storage_class, dataSource=source))
    assert world.passing("copy") == ["a"]


@pytest.mark.parametrize("kind", ["VolumeSnapshot", "PersistentVolumeClaim"])
def test_a_source_that_is_being_deleted_is_refused(world, kind):
    world.bound("origin", ["a"])
    world.snapshot("origin", "origin", ["a"])
    source = snapshot_source if kind == "VolumeSnapshot" else objects.clone_source
    world.claim("copy", 1, dataSource=source("origin"))
    world.patch(kind, "origin", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    assert world.reason("copy").endswith("default/origin is being deleted")


def test_a_clone_s_scratch_space_counts_once(world):
    world.bound("origin", ["a"], 5)
    world.node("a", 20, **{"lv-origin": 5})
    world.claim("copy", 5, dataSource=objects.clone_source("origin"))
    world.select("copy", "a")
    world.claim("rest", 9)
    world.claim("more", 10)
    for listed in ({}, {f"snapshot-for-{volume_of('copy')}": 1}):
        world.node("a", 20, **{"lv-origin": 5}, **listed)
        assert [world.passing(each, nodes=["a"]) for each in ("rest", "more")] == [["a"], []]
