"""capacity on dead nodes, and by a node label."""

import pytest

from extender.errors import CommandError
from extender.sandbox import csi
from extender.sandbox.objects import GIB
from tests.support.advice import ask
from tests.support.csi import CsiWorld

NOT_READY = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
ZONE = "topology.kubernetes.io/zone"


def sizes(totals):
    return {t["pool"]: (t["free"] // GIB, t["unavailable"] // GIB) for t in totals}


async def test_a_dead_node_is_shown_as_such_and_its_space_is_not_free(world):
    world.patch("Node", "a", status=NOT_READY)
    world.delete("Node", "b")
    answer = (await ask(world, "capacity", "-o", "json")).json
    rows = {p["node"]: (p["state"], p["largestVolume"] // GIB) for p in answer["pools"]}
    assert rows == {"a": ("NotReady", 0), "b": ("Gone", 0), "c": ("Ready", 100)}
    assert sizes(answer["totals"]) == {"HDD": (0, 180), "SSD": (100, 200)}
    text = (await ask(world, "capacity")).text
    assert text.splitlines()[2].split()[:3] == ["a", "HDD", "NotReady"]
    assert "not Ready: 180Gi of HDD, 200Gi of SSD" in text


async def test_a_shared_pool_stays_free_while_one_of_its_nodes_is_up():
    world = CsiWorld()
    world.add(csi.csi_class("san", csi.DRIVER, **{"topolvm.io/device-class": "san"}))
    world.publish("all", 300, "san", {"zone": "x"})
    world.patch("Node", "a", status=NOT_READY)
    totals = (await ask(world, "capacity", "-o", "json")).json["totals"]
    assert sorted(sizes(totals).values()) == [(200, 100), (300, 0)]


@pytest.mark.parametrize("label", ["zone", ZONE])
async def test_totals_by_a_label(world, label):
    for node in "ab":
        world.patch("Node", node, metadata={"labels": {ZONE: "east"}})
    world.patch("Node", "b", status=NOT_READY)
    answer = (await ask(world, "capacity", "--by", label, "-o", "json")).json
    assert answer["by"] == ZONE
    assert [(group["value"], sizes(group["totals"])) for group in answer["groups"]] == [
        ("east", {"HDD": (180, 0), "SSD": (100, 100)}),
        (None, {"SSD": (100, 0)}),
    ]
    rows = [
        line.split()[:4] for line in (await ask(world, "capacity", "--by", label)).text.split("\n")
    ]
    assert rows[3:5] == [["east", "SSD", "2", "200Gi"], ["<none>", "SSD", "1", "100Gi"]]


async def test_a_label_that_is_misspelt_or_ambiguous_is_refused(world):
    world.patch("Node", "a", metadata={"labels": {"x.io/rack": "1", "y.io/rack": "2"}})
    with pytest.raises(
        CommandError, match=r"no node has the label x.io/rak; did you mean x.io/rack"
    ):
        await ask(world, "capacity", "--by", "x.io/rak")
    with pytest.raises(CommandError, match=r"could mean any of x.io/rack, y.io/rack"):
        await ask(world, "capacity", "--by", "rack")
