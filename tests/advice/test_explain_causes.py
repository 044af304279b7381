"""explain leads with pending's cause, and offers only remedies that help."""

import pytest

from extender.pods.cluster.node_filters import format_cpu
from extender.pods.scheduling.places.plugin import WHOSE
from extender.sandbox import objects
from tests.support.advice import ask, by_pod

CORDONED = {
    "unschedulable": True,
    "taints": [{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}],
}


async def explained(world):
    """The lines of the text, and the JSON, whose cause must be pending's."""
    found = (await by_pod(world, "explain", "p"))["p"]
    assert found["cause"] == (await by_pod(world, "pending"))["p"]["causes"][0]
    text = (await ask(world, "explain", "p")).text
    assert "?." not in text
    return text.splitlines(), found


@pytest.mark.parametrize(
    ("claims", "cpu", "rule", "words"),
    [
        (["huge"], "1", "capacity", "not enough free space"),
        (["classless"], "1", "no-class", "there is no StorageClass absent"),
        (["hug"], "1", "unseen", "there is no claim default/hug; did you mean huge?"),
        ([], "440050m", "cpu", "short by 436.05 CPU on a"),
    ],
)
async def test_uncordoning_is_not_offered_in_vain(world, claims, cpu, rule, words):
    world.patch("Node", "c", spec=CORDONED)
    world.claim("huge", 2048, "ssd")
    world.claim("classless", 1, "absent")
    world.pod("p", *claims, cpu=cpu)
    lines, found = await explained(world)
    assert (found["cause"]["rule"], found["alternatives"]) == (rule, [])
    assert words in lines[2]
    assert lines[3].endswith(f"To unblock it: {found['cause']['remedy']}.")
    assert "uncordon" not in "".join(lines)


@pytest.mark.parametrize(("ready", "offered"), [("True", True), ("Unknown", False)])
async def test_uncordoning_comes_second_where_it_is_enough(world, ready, offered):
    world.add(objects.node("large", "64"))
    conditions = [{"type": "Ready", "status": ready}]
    world.patch("Node", "large", spec=CORDONED, status={"conditions": conditions})
    world.pod("p", cpu="9")
    lines, found = await explained(world)
    assert found["cause"]["rule"] == "cpu"
    assert [each["rule"] for each in found["alternatives"]] == ["cordon"] * offered
    second = "Or, for 1 node: the node is cordoned. To unblock it: kubectl uncordon NODE."
    assert (lines[5] == second) is offered


async def test_a_misspelt_scheduler_is_the_headline(world, file):
    world.pod("p", schedulerName="hwameistor-schedular")
    words = "waits: it asks for the scheduler hwameistor-schedular; did you mean hwameistor-"
    assert (await explained(world))[0][0] == f"Pod default/p {words}scheduler?"
    path = file(objects.pod("new", schedulerName="hwameistor-schedular"))
    assert words in (await ask(world, "explain", "-f", path)).text.splitlines()[0]
    assert "?." not in (await ask(world, "fit", "-f", path)).text
    path = file(objects.pod("new", schedulerName="volcano"))
    assert (await by_pod(world, "explain", "-f", path))["new"]["cause"] is None


async def test_a_kept_place_is_the_headline(world):
    world.pod("p")
    refusal = {"type": "PodScheduled", "reason": "Unschedulable", "message": f"kept for {WHOSE}"}
    world.patch("Pod", "p", status={"conditions": [refusal]})
    assert (await explained(world))[0][0] == f"Pod default/p waits: its room is kept for {WHOSE}."


async def test_a_node_name_that_keeps_a_claim_unprovisioned_is_the_headline(world):
    world.claim("data", 1)
    world.pod("p", "data", nodeName="a")
    lines, found = await explained(world)
    assert lines[0].startswith("Pod default/p (on a) waits: it has nodeName a")
    assert not found["canRun"]


async def test_a_pinned_claim_leads_with_its_command(world):
    world.claim("data", 1)
    world.select("data", "gone")
    world.pod("p", "data")
    lines, found = await explained(world)
    assert lines[0] == "Pod default/p waits for its claim to be freed."
    assert lines[3] == f"  {found['pinnedClaims'][0]['fix']}"


@pytest.mark.parametrize("spec", [{}, {"nodeName": "a", "schedulerName": "other"}])
async def test_a_pod_that_nothing_holds_up_has_no_cause_and_its_scores_are_explained(world, spec):
    world.pod("p", **spec)
    assert (await by_pod(world, "explain", "p"))["p"]["cause"] is None
    text = (await ask(world, "explain", "p")).text
    assert text.splitlines()[0].endswith(": 3 of 3 nodes pass")
    assert "Score is how the extender ranks" in text


def test_cpu_reads_as_people_write_it():
    amounts = {0: "0", 500: "500m", 1000: "1", 1001: "1.001", 10_000: "10", 436_050: "436.05"}
    assert {millis: format_cpu(millis) for millis in amounts} == amounts
