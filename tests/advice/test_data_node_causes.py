"""pending, explain and the pod's Event lead with the node that has the pod's data."""

import pytest

from extender.pods.scheduling.data_node_events import REASON, SECONDS_PER_POD, SETTLE_SECONDS
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from tests.support.advice import ask, by_pod
from tests.support.csi import CsiWorld

UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
DEAD = {
    "spec": {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}]},
    "status": {"conditions": [{"type": "Ready", "status": "Unknown"}]},
}
TROUBLES = {
    "cordon": ({"spec": {"unschedulable": True}}, "is cordoned"),
    "node-not-ready": (DEAD, "is NotReady"),
    "node-gone": (None, "is gone"),
    "cpu": ({"status": {"allocatable": {"cpu": "1"}}}, "is short of 2 CPU"),
    "taint": (
        {"spec": {"taints": [{"key": "k", "effect": "NoSchedule"}]}},
        "is ruled out: the pod does not tolerate the taint k:NoSchedule",
    ),
}


def events(world):
    world.advance(SETTLE_SECONDS)
    world.advance(SECONDS_PER_POD)
    return [each.message for each in world.notices if each.reason == REASON]


def waits(world, name, *claims, **spec):
    world.pod(name, *claims, **spec)
    world.patch("Pod", name, status=UNSCHEDULABLE)


async def first_cause(world, name="db"):
    found = (await by_pod(world, "pending"))[name]
    return found["cause"], found["causes"][0]["reason"]


@pytest.mark.parametrize("cause", TROUBLES)
@pytest.mark.parametrize("driver", ["hwameistor", "csi", "unserved"])
async def test_all_three_say_what_is_wrong_on_the_volume_s_node(world, driver, cause):
    if driver == "hwameistor":
        world.bound("data", ["a"])
    elif driver == "csi":
        world = CsiWorld()
        world.provision("data", "a", 1)
    else:
        volume = csi.local_persistent_volume("pv", GIB, "", {"kubernetes.io/hostname": "a"}, "x")
        world.add(volume, objects.bound_claim("data", GIB, "pv", ""))
    change, clause = TROUBLES[cause]
    world.patch("Node", "a", **change) if change else world.delete("Node", "a")
    waits(world, "db", "data", cpu="3")
    words = f"its volume is on a, which {clause}"
    assert await first_cause(world) == (cause, words)
    assert words in (await ask(world, "pending")).text.replace("\n", " ")
    explained = (await ask(world, "explain", "db")).text
    assert explained.splitlines()[2] == f"I{words[1:]}."
    assert "let the pod run where" not in explained
    (event,) = events(world)
    assert event.startswith(f"The pod cannot run: {words}")


async def test_a_mirror_s_nodes_are_both_named_and_the_one_that_is_easier_to_mend_leads(world):
    world.bound("data", ["a", "b"])
    world.patch("Node", "a", **DEAD)
    world.pod("neighbour", nodeName="b", cpu="3")
    world.pod("db", "data", cpu="3")
    words = "its volume is on b, which is short of 2 CPU, and on a, which is NotReady"
    assert await first_cause(world) == ("cpu", words)


async def test_volumes_on_different_nodes_are_named(world):
    world.bound("data", ["a"])
    world.bound("logs", ["b"])
    world.pod("db", "data", "logs")
    cause, words = await first_cause(world)
    assert cause == "volumes-apart"
    assert words.endswith("claim data is on a; the volume of claim logs is on b")


async def test_a_node_that_lost_the_driver_s_label_is_not_called_gone():
    world = CsiWorld()
    world.provision("data", "a", 1)
    world.patch("Node", "a", metadata={"labels": {csi.NODE_KEY: None}})
    world.pod("db", "data")
    assert (await first_cause(world))[0] == "node-label"


@pytest.mark.parametrize("trouble", ["capacity", "cordon", "node-gone"])
async def test_a_clone_is_told_of_its_source_s_node(trouble):
    world = CsiWorld("topolvm.io")
    world.provision("source", "a", 60)
    world.publish("a", 40)
    world.claim("copy", 60, dataSource=objects.clone_source("source"))
    world.pod("db", "copy")
    if trouble == "cordon":
        world.patch("Node", "a", spec={"unschedulable": True})
    elif trouble == "node-gone":
        world.delete("Node", "a")
    cause, words = await first_cause(world)
    assert (cause, words.startswith("its clone source is on a, which is")) == (trouble, True)
    assert ("short of 20Gi" in words) == (trouble == "capacity")
    for command in (["pending"], ["explain", "db"]):
        assert "correct the claim's source" not in (await ask(world, *command)).text


async def test_the_event_follows_the_node_and_is_not_repeated(world):
    world.bound("data", ["a"])
    world.claim("huge", 900)
    waits(world, "untied", "huge")
    waits(world, "foreign", "data", schedulerName="other", cpu="9")
    waits(world, "db", "data")
    assert events(world) == []
    world.patch("Node", "a", spec={"unschedulable": True})
    assert len(events(world)) == 1
    world.advance(300)
    assert len(events(world)) == 1
    world.delete("Node", "a")
    assert "which is gone" in events(world)[1]
    world.delete("Pod", "db")
    assert (REASON, "default/db") not in world.context.deadlines
