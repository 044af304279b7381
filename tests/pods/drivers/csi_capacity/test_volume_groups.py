"""OpenEBS LVM with a pattern: node a has two matching volume groups of 100Gi."""

import pytest

from extender.sandbox import csi
from extender.sandbox.objects import GIB
from tests.support.csi import CsiWorld

LVM = "local.csi.openebs.io"


def scan(world, first, second):
    world.add(csi.lvm_node("a", {"data1": first * GIB, "data2": second * GIB, "root": 900 * GIB}))


@pytest.fixture
def world():
    world = CsiWorld(LVM, {"vgpattern": "^data"})
    scan(world, 100, 100)
    return world


@pytest.mark.parametrize(
    ("sizes", "fit"),
    [([80, 80], True), ([40, 40, 60, 60], True), ([60, 60, 60], False), ([80, 80, 80], False)],
)
def test_each_of_a_pod_s_claims_needs_room_in_one_group(world, sizes, fit):
    for number, size in enumerate(sizes):
        world.claim(f"c{number}", size)
    assert bool(world.passing(*(f"c{n}" for n in range(len(sizes))), nodes=["a"])) is fit


def test_a_volume_takes_from_one_group_from_its_hold_until_the_scan_shows_it(world):
    world.provision("first", "a", 60)
    for name, gib in {"second": 60, "third": 60, "small": 40}.items():
        world.claim(name, gib)
    assert world.passing("second", nodes=["a"], hold=True) == ["a"]
    assert "may need the same volume group" in world.judge("third", nodes=["a"]).parked
    for step in (
        lambda: world.select("second", "a"),
        lambda: world.make("second", "a", 60),
        lambda: scan(world, 40, 100),
        lambda: scan(world, 40, 40),
    ):
        step()
        assert not world.judge("third", nodes=["a"]).passed
        assert (world.passing("small", nodes=["a"]), world.free()) == (["a"], 80)
    assert "any one of the volume groups" in world.reason("third", nodes=["a"])


async def test_a_class_of_one_group_competes_with_the_pattern(world):
    world.add(csi.csi_class("one", LVM, volgroup="data1"))
    world.publish("a", 100, "one")
    world.claim("named", 80, "one")
    world.select("named", "a")
    for name in ("first", "second"):
        world.claim(name, 80)
    assert world.passing("first", nodes=["a"]) == ["a"]
    assert not (await world.pipeline.filter(world.pod("p", "first", "second"), ["a"])).passed
    world.select("named", None)
    assert await world.woken() == ["p"]
