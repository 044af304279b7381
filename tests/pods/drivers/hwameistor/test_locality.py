import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, MIGRATE_STATE
from tests.support.world import NODES, volume_of


@pytest.mark.parametrize(
    ("replicas", "published", "expected"),
    [
        pytest.param(["a"], "", ["a"], id="one replica"),
        pytest.param(["a", "b"], "", ["a", "b"], id="detached, so either replica"),
        pytest.param(["a", "b"], "a", ["a"], id="a replacement pod joins the published node"),
        pytest.param(["a"], "b", [], id="published where there is no replica"),
        pytest.param(["elsewhere"], "", [], id="replica on a node that was not offered"),
    ],
)
def test_a_bound_volume_pins_its_pod(world, replicas, published, expected):
    world.nodes()
    world.bound("data", replicas, published=published)
    assert world.passing("data") == expected


def test_each_node_is_told_the_claim_and_the_rule(world):
    world.nodes()
    world.bound("data", ["a", "b"], published="a")
    assert world.judge("data", nodes=[*NODES, "diskless"]).refused == {
        "b": "node(s) refused claim data: its volume is still attached (published) to another node",
        "c": "node(s) refused claim data: no replica of its volume is there",
        "diskless": "node(s) refused claim data: no LocalStorageNode",
    }


def test_several_volumes_must_all_be_there(world):
    world.nodes()
    world.bound("one", ["a", "b"])
    world.bound("two", ["b", "c"])
    assert world.passing("one", "two") == ["b"]


def test_a_migrating_volume_goes_nowhere_until_it_has_moved(world):
    world.nodes()
    world.bound("data", ["a"], migrating=True)
    assert "its volume lv-data is migrating" in world.reason("data")
    world.add(objects.local_volume("lv-data", GIB, ["b"]))
    world.patch(
        "LocalVolume", "lv-data", metadata={"annotations": {MIGRATE_STATE: "migrateCompleted"}}
    )
    assert world.passing("data") == ["b"]


def test_an_unplaced_or_missing_volume_goes_nowhere(world):
    world.nodes()
    world.bound("data", ["a"], placed=False)
    assert "has not been placed" in world.reason("data")
    world.delete("LocalVolume", "lv-data")
    assert "LocalVolume lv-data does not exist" in world.reason("data")


@pytest.mark.parametrize(("state", "expected"), [("Maintain", ["a"]), ("Offline", [])])
def test_only_an_offline_node_turns_away_an_existing_volume(world, state, expected):
    world.node("a", state=state)
    world.bound("data", ["a"])
    assert world.passing("data") == expected


@pytest.mark.parametrize("lag", [{"state": "NotReady"}, {"synced": False}])
async def test_a_degraded_volume_runs_only_beside_a_sound_replica(world, lag):
    world.nodes()
    world.bound("data", ["a", "b"], state="NotReady")
    world.add(objects.replica("lv-data", "a"), objects.replica("lv-data", "b", **lag))
    assert world.passing("data") == ["a"]
    refused = (await world.pipeline.filter(world.pod("p", "data"), ["b"])).refused
    assert refused["b"].endswith("the replica of its volume there is not Ready and synced")
    world.add(objects.replica("lv-data", "b"))
    assert await world.woken() == ["p"]


def test_a_full_node_still_takes_the_volume_that_it_has(world):
    world.node("a", 10, **{"lv-data": 10})
    world.bound("data", ["a"], 10)
    assert world.passing("data") == ["a"]


def test_a_dataset_volume_is_usable_from_any_storage_node(world):
    world.nodes()
    world.bound("data", ["a"], published="a")
    annotations = {"hwameistor.io/acceleration-dataset": "true"}
    world.patch("LocalVolume", "lv-data", metadata={"annotations": annotations})
    assert world.passing("data") == NODES


def test_a_bound_claim_is_ours_by_its_driver_even_without_its_class(world):
    world.nodes()
    world.bound("data", ["b"])
    world.delete("StorageClass", "hdd")
    assert world.passing("data") == ["b"]


def test_a_pending_claim_that_names_a_volume_is_an_existing_one(world):
    world.nodes()
    world.bound("data", ["b"], 15)
    world.patch("PersistentVolumeClaim", "data", status={"phase": "Pending"})
    assert world.passing("data") == ["b"]


def test_a_claim_stays_where_its_provisioning_began(world):
    world.nodes()
    world.claim("selected", 1)
    world.select("selected", "b")
    world.claim("begun", 1)
    world.add(objects.local_volume(volume_of("begun"), GIB, ["c"], placed=False))
    assert (world.passing("selected"), world.passing("begun")) == (["b"], ["c"])


@pytest.mark.parametrize(
    ("kind", "name", "changes", "words"),
    [
        ("PersistentVolumeClaim", "data", {"status": {"phase": "Lost"}}, "it is Lost"),
        ("PersistentVolumeClaim", "data", {"spec": {"volumeName": None}}, "names no volume"),
        ("PersistentVolume", "pv-data", {"spec": {"csi": {"volumeHandle": ""}}}, "volumeHandle"),
    ],
)
def test_a_broken_claim_goes_nowhere(world, kind, name, changes, words):
    world.nodes()
    world.bound("data", ["a"])
    world.patch(kind, name, **changes)
    assert words in world.reason("data")


def test_pods_with_nothing_of_ours_pass_nodes_without_hwameistor(world):
    world.add(
        objects.storage_class("cloud", "ebs.csi.aws.com", replicaNumber="many"),
        objects.claim("pending", "1Ei", "cloud"),
        objects.claim("classless", "1Gi", ""),
        objects.claim("class-gone", "1Gi", "gone"),
        objects.persistent_volume("nfs", GIB, driver="nfs.csi.k8s.io"),
        objects.bound_claim("bound", GIB, "nfs", "hdd"),
        objects.bound_claim("volume-gone", GIB, "gone", "cloud"),
    )
    claims = ["pending", "classless", "class-gone", "bound", "volume-gone"]
    assert world.passing(*claims) == NODES
    assert world.passing(volumes=[{"name": "scratch", "emptyDir": {}}]) == NODES
    assert world.scores(*claims) == [0, 0, 0]


def test_an_unreadable_object_affects_only_the_pods_that_need_it(world):
    world.nodes()
    world.bound("broken", ["a"])
    world.bound("sound", ["a"])
    world.patch("LocalVolume", "lv-broken", spec={"config": {"replicas": "a"}})
    assert world.reason("broken") == (
        "node(s) refused: LocalVolume lv-broken cannot be read: "
        "spec.config.replicas must be a list, not a string"
    )
    assert world.passing("sound") == ["a"]


def test_an_unreadable_storage_node_is_the_only_one_refused(world):
    world.nodes()
    world.claim("data", 1)
    world.patch("LocalStorageNode", "b", status={"pools": ["HDD"]})
    result = world.judge("data")
    assert result.passed == ["a", "c"]
    assert "LocalStorageNode cannot be read" in result.refused["b"]


def test_an_unreadable_volume_s_migration_still_holds_up_its_group(world):
    world.nodes()
    world.bound("data", ["a"], group="g")
    world.bound("sibling", ["a"], group="g", migrating=True)
    world.patch("LocalVolume", "lv-sibling", spec={"config": {"replicas": "a"}})
    assert "lv-sibling of its LocalVolumeGroup g is migrating" in world.reason("data")


def test_a_claim_that_an_unreadable_group_lists_waits(world):
    world.nodes()
    world.claim("data", 1)
    world.add(objects.volume_group("g", ["data"], ["a"]))
    world.patch("LocalVolumeGroup", "g", spec={"accessibility": {"nodes": "a"}})
    assert "LocalVolumeGroup g has no nodes" in world.reason("data")
