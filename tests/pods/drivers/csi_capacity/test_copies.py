import pytest

from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB, clone_source, merged, snapshot_source
from tests.support.csi import CsiWorld
from tests.support.world import NODES, volume_of

ZFS = "zfs.csi.openebs.io"
HANDLE = f"id-{volume_of('origin')}"
SOURCES = {"clone": clone_source("origin"), "restore": snapshot_source("s")}


def with_source(driver=csi.DRIVER, **content):
    world = CsiWorld(driver)
    world.provision("origin", "b", 5)
    spec = content or {"source": {"volumeHandle": HANDLE}}
    world.add(objects.snapshot("s", "origin", 5 * GIB))
    world.add(merged(objects.snapshot_content("s", "any"), {"spec": spec}))
    return world


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    ("driver", "nodes"), [(csi.DRIVER, ["b"]), (ZFS, ["b"]), ("other.example", NODES)]
)
def test_only_a_local_driver_s_copy_goes_beside_its_source(source, driver, nodes):
    world = with_source(driver)
    world.claim("copy", 5, dataSource=source)
    assert world.passing("copy") == nodes


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    ("driver", "gib", "parameters", "words"),
    [
        (csi.DRIVER, 4, {}, "needs at least 5Gi"),
        (csi.DRIVER, 5, {"topolvm.io/device-class": "ssd"}, "a copy stays in it"),
        (ZFS, 6, {}, "needs exactly 5Gi"),
    ],
)
def test_what_the_driver_would_refuse_is_refused(source, driver, gib, parameters, words):
    world = with_source(driver)
    world.add(csi.csi_class("other", driver, **parameters))
    world.claim("copy", gib, "other", dataSource=source)
    assert world.reason("copy").endswith(words)


def test_openebs_lvm_has_no_clones():
    world = with_source("local.csi.openebs.io")
    world.claim("copy", 5, dataSource=SOURCES["clone"])
    assert world.reason("copy").endswith("cannot clone a volume")


@pytest.mark.parametrize(
    ("driver", "content", "nodes"),
    [
        (ZFS, {"source": {"snapshotHandle": f"{HANDLE}@s"}}, ["b"]),
        (csi.DRIVER, {"source": {"volumeHandle": "gone"}}, NODES),
        (
            "other.example",
            {"nodeAffinity": [{"matchLabelExpressions": [{"key": csi.NODE_KEY, "values": ["c"]}]}]},
            ["c"],
        ),
    ],
    ids=["made by hand", "its volume is gone", "its own topology"],
)
def test_other_ways_to_find_a_snapshot_s_node(driver, content, nodes):
    world = with_source(driver, **content)
    world.claim("copy", 5, dataSource=SOURCES["restore"])
    assert world.passing("copy") == nodes


async def test_a_restore_is_woken_when_its_snapshot_is_ready():
    world = with_source()
    world.add(objects.snapshot("s", "origin", ready=False))
    world.claim("copy", 5, dataSource=SOURCES["restore"])
    assert not (await world.pipeline.filter(world.pod("p", "copy"), NODES)).passed
    world.add(objects.snapshot("s", "origin"))
    assert await world.woken() == ["p"]


def test_a_copy_that_is_made_away_from_its_selected_node_is_counted_where_it_is(world):
    world.claim("copy", 30)
    world.select("copy", "a")
    world.make("copy", "b", 30)
    assert (world.free("a"), world.free("b")) == (100, 70)
