"""Which claims are this driver's, which pool they draw on, and how much they take."""

import pytest

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, MIB, merged
from tests.support.csi import CsiWorld
from tests.support.world import NODES, World, volume_of

LVM, ZFS = "local.csi.openebs.io", "zfs.csi.openebs.io"
LINSTOR, LONGHORN = "linstor.csi.linbit.com", "driver.longhorn.io"
LOCAL_ONLY = {"allowRemoteVolumeAccess": "false"}
ZONE = "topology.kubernetes.io/zone"
XFS = {"csi.storage.k8s.io/fstype": "xfs"}


def two_large_claims_pass(world, storage_class="lvm"):
    world.claim("one", 60, storage_class)
    world.claim("two", 60, storage_class)
    return world.passing("one", "two") == NODES


async def findings(world):
    checks = world.service.volumes.drivers[1].checks()
    return [each.message for check in checks.values() async for each in check]


@pytest.mark.parametrize(
    ("ignored", "change", "ours"),
    [
        ("", None, True),
        ("other.example", None, True),
        ("topolvm.io", None, False),
        ("", csi.csi_driver(publishes=False), False),
        ("", merged(csi.csi_class(), {"volumeBindingMode": "Immediate"}), False),
    ],
    ids=["by default", "another is ignored", "ignored", "does not publish", "Immediate"],
)
def test_whose_claims_are_summed(ignored, change, ours):
    world = CsiWorld(ignored_drivers=ignored)
    world.add(*filter(None, [change]))
    assert two_large_claims_pass(world) is not ours


def test_with_all_ignored_neither_kind_is_watched():
    assert not [kind for kind in World(ignored_drivers="*").context.cache.stores if "CSI" in kind]


def test_a_driver_with_its_own_package_keeps_its_claims(world):
    world.add(csi.csi_driver(objects.LVM_DRIVER))
    world.nodes(200)
    world.publish("b", 100, "hdd")
    assert two_large_claims_pass(world, "hdd")
    assert {kind.label for _, kind, _ in world.storage.pools()} == {"HDD", "lvm"}


async def test_a_driver_that_is_let_go_and_taken_again_keeps_its_promises(world):
    world.claim("promised", 50)
    world.select("promised", "a")
    assert not two_large_claims_pass(world)
    await world.pipeline.filter(world.pod("p", "one", "two"), NODES)
    world.delete("CSIDriver", csi.DRIVER)
    assert (await world.woken(), list(world.storage.pools())) == (["p"], [])
    world.add(csi.csi_driver())
    assert world.free() == 50


async def test_maximum_volume_size_holds_for_each_claim(world):
    world.publish("a", 100, maximumVolumeSize="40Gi")
    for name, gib in {"one": 40, "two": 40, "large": 41}.items():
        world.claim(name, gib)
    assert world.passing("one", "two") == NODES
    refused = (await world.pipeline.filter(world.pod("p", "large"), ["a"])).refused
    assert "larger than the largest volume" in refused["a"]
    world.publish("a", 100, maximumVolumeSize="50Gi")
    assert await world.woken() == ["p"]


@pytest.mark.parametrize(
    ("fields", "passes"),
    [
        ({"capacity": None, "maximumVolumeSize": "1Gi"}, True),
        ({"capacity": None}, False),
        ({"capacity": "8Ei"}, True),
        ({"nodeTopology": None}, False),
    ],
)
def test_a_figure_with_parts_missing_or_huge(world, fields, passes):
    world.publish("a", 100, **fields)
    world.claim("data", 1)
    assert ("a" in world.passing("data")) is passes


def test_a_full_pool_is_not_taken_for_a_missing_one(world):
    world.add(objects.node("d", labels={csi.NODE_KEY: "d"}))
    world.claim("data", 1)
    assert world.reason("data", nodes=["d"]).endswith("no lvm pool")
    world.publish("d", 0)
    assert "not enough free space" in world.reason("data", nodes=["d"])


@pytest.fixture
def zone(world):
    """a and b share 100Gi."""
    world.patch("Node", "c", metadata={"labels": {"zone": "y"}})
    world.delete("CSIStorageCapacity", "lvm-a")
    world.delete("CSIStorageCapacity", "lvm-b")
    world.publish("x", 100, labels={"zone": "x"})
    return world


def test_a_figure_over_several_nodes_is_one_pool(zone):
    for name in ("one", "two", "three"):
        zone.claim(name, 40)
    assert zone.passing("one", hold=True) == zone.passing("two", hold=True) == NODES
    assert "the room is held" in zone.judge("three").parked
    zone.select("one", "a")
    zone.select("two", "b")
    assert (zone.passing("three"), zone.free("a"), zone.free("b")) == (["c"], 20, 20)
    zone.make("one", "a", 40)
    zone.publish("x", 60, labels={"zone": "x"})
    assert (zone.passing("three"), zone.free("a"), zone.free("b")) == (["c"], 20, 20)


def test_a_nominee_keeps_its_room_on_the_whole_pool(zone):
    zone.claim("urgent", 60)
    zone.claim("other", 60)
    zone.add(merged(objects.pod("p", "urgent"), {"status": {"nominatedNodeName": "a"}}))
    assert zone.passing("other") == ["c"]


async def test_nodes_join_and_leave_a_pool_by_their_labels(zone):
    zone.claim("taken", 60)
    zone.select("taken", "b")
    zone.claim("data", 30)
    zone.add(objects.node("d"))
    await zone.pipeline.filter(zone.pod("p", "data"), ["d"])
    zone.patch("Node", "d", metadata={"labels": {"zone": "x"}})
    assert (await zone.woken(), zone.free("d")) == (["p"], 40)
    zone.delete("Node", "a")
    assert (zone.passing("data", nodes=["a", "b", "d"]), zone.free("d")) == (["b", "d"], 40)


def test_the_more_specific_figure_wins(zone):
    zone.publish("a", 10, labels={"zone": "x", csi.NODE_KEY: "a"})
    assert (zone.free("a"), zone.free("b")) == (10, 100)
    zone.delete("CSIStorageCapacity", "lvm-a")
    assert zone.free("a") == 100


@pytest.mark.parametrize(
    ("driver", "first", "second", "setting", "shared"),
    [
        (csi.DRIVER, {}, XFS, "", True),
        (csi.DRIVER, {}, {"topolvm.io/device-class": "ssd"}, "", False),
        (csi.DRIVER, {}, {"topolvm.io/device-class": "ssd"}, "lvm+xfs", True),
        (ZFS, {"poolname": "tank/db"}, {"poolName": "tank/logs"}, "", True),
        (ZFS, {"poolname": "tank/db"}, {"poolname": "other/db"}, "", False),
        (LVM, {"volgroup": "vg"}, {"vgpattern": "^vg$"}, "", True),
        (LVM, {"volgroup": "vg"}, {"volgroup": "vg", "vgpattern": "unused"}, "", True),
        (LONGHORN, {}, {"fsType": "xfs"}, "", True),
        ("other.example", {}, {}, "", False),
    ],
)
def test_classes_that_name_the_same_pool_share_it(driver, first, second, setting, shared):
    world = CsiWorld(driver, first, shared_pools=setting)
    world.add(csi.csi_class("xfs", driver, **second))
    for node in "ab":
        world.publish(node, 100, "xfs")
    world.provision("old", "a", 30, "xfs")
    world.claim("one", 40)
    world.claim("two", 40, "xfs")
    assert world.passing("one", "two") == (["b"] if shared else ["a", "b"])


def test_a_class_that_joins_a_pool_ends_no_hold(world):
    for name in ("one", "two"):
        world.claim(name, 60)
    world.passing("one", hold=True)
    world.add(csi.csi_class("xfs", **XFS))
    assert "the room is held" in world.judge("two").parked


def test_a_mirror_takes_twice_its_size_from_the_group_that_it_shares():
    driver = "lvm.csi.metal-stack.io"
    world = CsiWorld(driver, {"type": "linear"})
    world.add(csi.csi_class("mirror", driver, type="mirror"))
    world.publish("a", 50, "mirror")
    world.provision("data", "a", 30, "mirror")
    assert world.free() == 40


@pytest.mark.parametrize(
    ("driver", "parameters", "maximum", "summed"),
    [
        (LINSTOR, LOCAL_ONLY, None, False),
        (LINSTOR, LOCAL_ONLY | {f"{LINSTOR}/overProvision": "1"}, None, True),
        (LVM, {"vgpattern": "vg"}, None, False),
        (ZFS, {"poolpattern": "tank"}, None, False),
        ("other.example", {}, "1Ti", False),
        ("hostpath.csi.k8s.io", {}, "1Ti", True),
    ],
)
def test_claims_are_summed_only_if_the_figure_bounds_their_sum(driver, parameters, maximum, summed):
    world = CsiWorld(driver, parameters)
    for node in NODES:
        world.publish(node, 100, maximumVolumeSize=maximum)
    assert two_large_claims_pass(world) is not summed
    world.claim("large", 500)
    assert bool(world.passing("large")) is bool(maximum and not summed)


@pytest.mark.parametrize(("figure", "thick"), [(89.99, True), (99.9, False)])
def test_a_figure_that_falls_by_a_volume_s_size_shows_that_the_pool_is_thick(figure, thick):
    world = CsiWorld(LINSTOR, LOCAL_ONLY)
    world.provision("first", "a", 10)
    world.publish("a", figure)
    world.advance(15)
    assert two_large_claims_pass(world) is not thick


@pytest.mark.parametrize("thick", [True, False])
@pytest.mark.parametrize(("driver", "maximum"), [(LINSTOR, None), ("other.example", "1Ti")])
async def test_a_first_burst_stops_at_the_figure_until_a_volume_shows_whether_the_pool_is_thin(
    driver, maximum, thick
):
    world = CsiWorld(driver, LOCAL_ONLY)
    world.publish("a", 100, maximumVolumeSize=maximum)
    for name in ("one", "two", "three"):
        world.claim(name, 40)
    for name in ("one", "two"):
        assert world.passing(name, nodes=["a"], hold=True) == ["a"]
        world.select(name, "a")
    assert "unless the lvm pool proves thin" in world.judge("three", nodes=["a"]).parked
    for name in ("one", "two"):
        world.make(name, "a", 40)
    assert (
        "whether it is thin" in (await world.pipeline.filter(world.pod("p", "three"), ["a"])).parked
    )
    world.advance(14)
    assert await world.woken() == []
    if thick:
        world.publish("a", 20, maximumVolumeSize=maximum)
    world.advance(1)
    assert await world.woken() == ["p"]
    assert world.passing("three", nodes=["a"]) == ([] if thick else ["a"])


@pytest.mark.parametrize(
    ("driver", "parameters", "free"),
    [
        (LONGHORN, {"storageCapacityMode": "zone"}, [70, 70, 100]),
        (LONGHORN, {"storageCapacityMode": "zone", "numberOfReplicas": "2"}, [70, 70, 100]),
        (
            LONGHORN,
            {"storageCapacityMode": "zone", "numberOfReplicas": "2", "volumeTopology": "zonal"},
            [40, 40, 100],
        ),
        (LONGHORN, {"storageCapacityMode": "node"}, [70, 100, 100]),
        (LONGHORN, {}, [70, 100, 100]),
        (LINSTOR, {"overProvision": "1"}, [70, 70, 70]),
        (LINSTOR, {"overProvision": "1", "placementCount": "2"}, [40, 40, 40]),
        (LINSTOR, {"overProvision": "1", "layerList": "storage"}, [70, 100, 100]),
        (
            LINSTOR,
            {"overProvision": "1", "allowRemoteVolumeAccess": f"- fromSame:\n  - {ZONE}"},
            [70, 70, 100],
        ),
    ],
)
def test_one_pool_that_each_node_s_figure_repeats_counts_once(driver, parameters, free):
    world = CsiWorld(driver, parameters)
    for node, zone in zip(NODES, "xxy", strict=True):
        world.patch("Node", node, metadata={"labels": {ZONE: zone}})
    world.provision("data", "a", 30)
    assert [world.free(node) for node in NODES] == free
    world.restart()
    assert [world.free(node) for node in NODES] == free
    world.delete("CSIStorageCapacity", "lvm-b")
    world.claim("small", 1)
    assert world.passing("small") == ["a", "c"]


@pytest.mark.parametrize(
    ("driver", "parameters", "mode", "request_", "taken"),
    [
        (csi.DRIVER, {}, "Filesystem", 5 * MIB, 8 * MIB),
        (csi.DRIVER, XFS, "Filesystem", MIB, 300 * MIB),
        (csi.DRIVER, XFS, "Block", MIB, 8 * MIB),
        (csi.DRIVER, {}, "Filesystem", 10**10, 9540 * MIB),
        (LVM, {}, "Filesystem", 1025 * MIB, 2 * GIB),
        (LVM, {}, "Filesystem", 10**6, MIB),
        (LVM, {"ThinProvision": "yes"}, "Filesystem", GIB, 0),
        (ZFS, {"fstype": "ext4"}, "Filesystem", 1025 * MIB, 2 * GIB),
        (ZFS, {"fstype": "zfs"}, "Filesystem", GIB, 0),
        (ZFS, {"fstype": "zfs", "thinprovision": "no"}, "Filesystem", GIB, GIB),
        ("driver.longhorn.io", {}, "Filesystem", MIB, 10 * MIB),
        ("other.example", {}, "Filesystem", 10**6, 10**6),
    ],
)
def test_what_a_claim_takes(driver, parameters, mode, request_, taken):
    world = CsiWorld(driver, parameters)
    world.add(objects.claim("data", request_, "lvm", volumeMode=mode))
    assert world.passing("data", hold=True) == NODES
    world.select("data", "a")
    assert world.free() * GIB == 100 * GIB - taken


def test_the_emptier_pool_scores_higher(world):
    world.publish("b", 51)
    world.claim("data", 2)
    assert world.scores("data") == [10, 5, 10]


def test_a_bound_volume_keeps_its_pod_and_an_available_one_needs_no_room(world):
    world.provision("data", "b", 90)
    assert world.passing("data") == ["b"]
    world.make("kept", "b", 50, claimRef=None)
    world.patch("PersistentVolume", volume_of("kept"), status={"phase": "Available"})
    world.claim("again", 50)
    assert world.passing("data", "again") == ["b"]


def test_a_claim_of_another_scheduler_counts_and_a_stuck_one_gives_up(world):
    world.advance(1)
    for name, gib in {"stuck": 60, "absurd": 10**6}.items():
        world.claim(name, gib)
        world.select(name, "a")
    assert world.free() == 40
    world.advance(361)
    assert (world.free(), world.metric("extender_stalled_claims")) == (100, 2)


async def test_doctor_s_warnings():
    world = CsiWorld(shared_pools="lvm+xsf")
    world.add(
        csi.csi_driver(ZFS, publishes=False),
        csi.csi_class("xfs", **{"topolvm.io/device-class": "ssd"}),
    )
    world.claim("data", 1)
    world.pod("stray", "data", schedulerName="default-scheduler")
    expected = ["does not publish", "names StorageClass xfs", "did you mean xfs", "default/stray"]
    assert [words in each for words, each in zip(expected, await findings(world), strict=True)] == [
        True
    ] * 4
