import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, local_volume, merged, volume_group
from tests.support.world import NODES, volume_of


@pytest.fixture
def world(world):
    world.node("a", 20)
    world.nodes(100, ["b", "c"])
    world.claim("one", 1)
    world.claim("two", 1)
    return world


def test_new_claims_follow_a_volume_that_is_being_made(world):
    world.add(local_volume(volume_of("one"), GIB, ["a"], placed=False, group="g"))
    world.add(volume_group("g", ["one"], ["a"]))
    assert world.passing("one", "two") == ["a"]


def test_they_follow_a_group_that_lists_any_of_the_pod_s_claims(world):
    world.add(volume_group("g", ["two", "another"], ["a"]))
    result = world.judge("one", "two")
    assert result.passed == ["a"]
    assert result.refused["b"].endswith("one, two: the pod's LocalVolumeGroup g is on other nodes")


def test_a_group_of_another_namespace_is_not_theirs(world):
    world.add(merged(volume_group("g", ["one"], ["a"]), {"spec": {"namespace": "other"}}))
    assert world.passing("one") == NODES


def test_a_group_that_does_not_list_the_claim_is_not_found(world):
    world.bound("old", ["a", "b"], group="g")
    world.add(volume_group("g", ["another"], ["b"]))
    assert world.passing("old", "one") == ["a", "b"]


async def test_one_replica_goes_to_a_pair_s_first_node_and_needs_room_on_both(world):
    world.bound("old", ["a", "b"], group="g")
    world.add(volume_group("g", ["old"], ["b", "a"]))
    assert (world.passing("old", "one"), world.passing("old")) == (["b"], ["a", "b"])
    world.node("a", 20, filler=20)
    refused = (await world.pipeline.filter(world.pod("p", "old", "one"), NODES)).refused
    assert refused["b"].endswith("wants room for it on every node of LocalVolumeGroup g")
    world.node("a", 20)
    assert await world.woken() == ["p"]


@pytest.mark.parametrize(
    ("storage_class", "words"),
    [("", 'whose storageClassName is ""'), ("gone", "whose StorageClass gone does not exist")],
)
def test_the_driver_fails_on_a_neighbour_whose_class_it_cannot_find(world, storage_class, words):
    world.add(
        objects.persistent_volume("share", GIB, storage_class, "nfs.csi.k8s.io"),
        objects.bound_claim("share", GIB, "share", storage_class),
    )
    assert f"claim one: the driver would fail on claim share, {words}" in world.reason(
        "share", "one"
    )
    world.bound("made", ["a"])
    assert world.passing("share", "made") == ["a"]
    world.patch("PersistentVolumeClaim", "share", spec={"storageClassName": None})
    assert world.passing("share", "one") == NODES


def test_a_class_that_is_only_in_the_beta_annotation_is_overlooked(world):
    world.claim("beta", 1, storageClassName=None)
    world.annotate("beta", {"volume.beta.kubernetes.io/storage-class": "hdd"})
    assert world.reason("beta").endswith("set spec.storageClassName")


async def test_a_group_without_nodes_yet_is_waited_for(world):
    world.add(volume_group("g", ["one"], []))
    refused = (await world.pipeline.filter(world.pod("p", "one"), NODES)).refused
    assert refused["a"].endswith("its LocalVolumeGroup g has no nodes yet")
    world.add(volume_group("g", ["one"], ["c"]))
    assert await world.woken() == ["p"]


def test_replicas_that_join_a_group_need_room_on_its_nodes_and_hold_only_there(world):
    world.add(volume_group("g", ["pair"], ["a", "b"]))
    world.claim("pair", 50, "mirrored")
    assert "it needs 2 replicas" in world.reason("pair", nodes=["b"])
    world.node("a", 50)
    world.claim("rival", 100)
    assert world.passing("pair", nodes=["a"], hold=True) == ["a"]
    assert world.passing("rival") == ["c"]


@pytest.mark.parametrize("claim", ["old", "one"])
async def test_a_group_migrates_when_any_member_does(world, claim):
    world.bound("old", ["a"], group="g")
    world.bound("sibling", ["a"], group="g", migrating=True)
    world.add(volume_group("g", ["one"], ["a"]))
    refused = (await world.pipeline.filter(world.pod("p", claim), NODES)).refused
    assert refused["a"].endswith("volume lv-sibling of its LocalVolumeGroup g is migrating")
    world.bound("sibling", ["a"], group="g")
    assert await world.woken() == ["p"]


@pytest.mark.parametrize("split", ["bound", "begun", "groups"])
def test_volumes_that_are_already_split_say_so(world, split):
    for claim, node in [("one", "a"), ("two", "b")]:
        if split == "bound":
            world.bound(claim, [node])
        elif split == "begun":
            world.add(objects.local_volume(volume_of(claim), GIB, [node]))
        else:
            world.add(volume_group(f"g-{claim}", [claim], [node]))
    assert "claims one, two: the volumes are already split" in world.reason("one", "two")
