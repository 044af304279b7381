"""Choosing a replicated claim's nodes, writing them to it, and putting the real affinity back."""

from http import HTTPStatus

import orjson
import pytest

from extender.kube.client import ApiError
from extender.pods.drivers.hwameistor.claim_annotations import AFFINITY, CHOSEN, SET_ASIDE, SKIP
from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE, local_volume, merged, volume_group
from tests.support.wishes import (
    HOSTNAME,
    REQUIRED,
    TAINT,
    ZONE,
    never_beside,
    preferring,
    requiring,
    spread_over,
)
from tests.support.world import volume_of

NODES = ["a", "b", "c", "d"]
CLAIM = "PersistentVolumeClaim"
NOT_D = requiring(HOSTNAME, "NotIn", "d")


@pytest.fixture
def world(world):
    for name, gib in zip(NODES, (100, 80, 60, 40), strict=True):
        world.node(name, gib)
        world.add(objects.zoned_node(name, "one"))
    world.claim("pair", 30, "mirrored")
    return world


async def chosen(world, pod, nodes=NODES, claim="pair"):
    assert (await world.pipeline.filter(pod, nodes)).parked
    await world.written()
    return world.annotations(claim)[CHOSEN]


async def selected(world, **spec):
    """Takes the claim as far as kube-scheduler does."""
    pod = world.pod("p", "pair", **spec)
    assert await chosen(world, pod) == "a,b"
    assert (await world.pipeline.filter(pod, NODES)).passed == ["a", "b"]
    world.select("pair", "a")


def free(world):
    """GiB on each node, after all promises."""
    resource = "LocalStorage_PoolHDD/bytes"
    room = world.context.ledger.room({"probe": {resource: 1}}, 0)[resource]
    return (room.after_tentative[world.context.index.positions(NODES)] // GIB).tolist()


async def test_room_is_kept_on_exactly_the_chosen_nodes_from_the_choice_on(world):
    world.patch("Node", "b", metadata={"labels": {HOSTNAME: "b.example"}})
    pod, kept = world.pod("p", "pair", affinity=NOT_D), [70, 50, 60, 40]
    for _ in range(2):
        assert "choosing its replicas' nodes" in (await world.pipeline.filter(pod, NODES)).parked
        assert (free(world), await world.woken()) == (kept, [])
    (written,) = (await world.written()).values()
    assert orjson.loads(written[AFFINITY]) == requiring(HOSTNAME, "In", "a", "b.example")
    assert (written[CHOSEN], orjson.loads(written[SET_ASIDE])) == ("a,b", NOT_D)
    assert await world.woken() == ["p"]
    assert (await world.pipeline.filter(pod, NODES)).passed == ["a", "b"]
    for step in (
        lambda: world.select("pair", "b"),
        world.restart,
        lambda: world.restart(reversed),
        lambda: world.advance(121),
        lambda: world.add(local_volume(volume_of("pair"), 30 * GIB, ["a", "b"])),
    ):
        assert free(world) == kept
        step()
    assert free(world) == kept
    assert [notice.reason for notice in world.notices] == ["ReplicaHoldExpired"]


@pytest.mark.parametrize(
    ("spec", "offered", "expected"),
    [
        ({}, ["d"], "a,d"),
        ({}, ["c", "d"], "c,d"),
        ({"affinity": preferring("d")}, NODES, "a,d"),
        ({"affinity": requiring(HOSTNAME, "NotIn", "a")}, ["d"], "b,d"),
        ({"nodeSelector": {"disk": "fast"}}, ["d"], "c,d"),
    ],
    ids=["roomiest peer", "offered peer", "preferred", "required", "nodeSelector"],
)
async def test_the_pod_s_wishes_count_in_the_choice(world, spec, offered, expected):
    for name in "cd":
        world.patch("Node", name, metadata={"labels": {"disk": "fast"}})
    assert await chosen(world, world.pod("p", "pair", **spec), offered) == expected


@pytest.mark.parametrize("fault", [{"taints": [TAINT]}, {"unschedulable": True}])
async def test_a_tainted_or_cordoned_node_gets_no_replica(world, fault):
    world.patch("Node", "a", spec=fault)
    assert await chosen(world, world.pod("p", "pair"), ["d"]) == "b,d"


async def test_three_replicas_take_three_zones(world):
    for name, zone in zip(NODES, "xxyz", strict=True):
        world.patch("Node", name, metadata={"labels": {ZONE: zone}})
    world.add(objects.storage_class("mirrored", replicaNumber="3"))
    assert await chosen(world, world.pod("p", "pair")) == "a,c,d"


async def test_nodes_that_share_a_hostname_cannot_be_told_apart(world):
    world.patch("Node", "b", metadata={"labels": {HOSTNAME: "a"}})
    assert (await world.pipeline.filter(world.pod("p", "pair"), NODES)).passed == NODES
    assert free(world) == [70, 50, 30, 10]
    world.delete("Node", "b")
    assert await chosen(world, world.pod("p", "pair"), ["a"]) == "a,c"


@pytest.mark.parametrize("loss", ["its nodes", "a peer's room"])
async def test_a_choice_that_has_gone_bad_is_made_again(world, loss):
    pod = world.pod("p", "pair")
    assert await chosen(world, pod) == "a,b"
    if loss == "its nodes":
        assert (await chosen(world, pod, ["c", "d"]), free(world)) == ("c,d", [100, 80, 30, 10])
    else:
        world.node("b", 80, snapshot=70)
        assert (await chosen(world, pod), free(world)) == ("a,c", [70, 10, 30, 40])


async def test_it_waits_while_its_only_peer_is_held_for_another_claim(world):
    world.nodes(1, ["c", "d"])
    world.claim("rival", 60)
    await world.pipeline.filter(world.pod("rival", "rival"), ["b"])
    pod = world.pod("p", "pair")
    world.advance(2)
    assert "other replicas is held" in (await world.pipeline.filter(pod, ["a"])).parked
    world.delete(CLAIM, "rival")
    assert await world.woken() == ["p"]


PUT_BACK = {
    "placed": lambda w: w.add(local_volume(volume_of("pair"), GIB, ["a", "b"])),
    "sent elsewhere": lambda w: w.add(local_volume(volume_of("pair"), GIB, "ac", placed=False)),
    "bound": lambda w: w.patch(CLAIM, "pair", spec={"volumeName": "static"}),
    "a peer is full": lambda w: w.node("b", 80, snapshot=70),
    "opted out": lambda w: w.annotate("pair", {SKIP: "true"}),
}


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("event", PUT_BACK.values(), ids=PUT_BACK)
async def test_the_real_affinity_is_put_back(world, event, crash):
    await selected(world, affinity=NOT_D)
    world.delete("Pod", "p")
    world.add(local_volume(volume_of("pair"), GIB, ["a", "b"], placed=False))
    assert await world.written() == {}
    event(world)
    if crash:
        world.restart()
    await world.written()
    left = world.annotations("pair")
    assert (orjson.loads(left[AFFINITY]), left.keys() & {CHOSEN, SET_ASIDE}) == (NOT_D, set())


async def test_a_pod_that_leaves_before_it_passes_leaves_nothing_behind(world):
    await chosen(world, world.pod("p", "pair"))
    world.delete("Pod", "p")
    world.advance(1)
    await world.written()
    assert (world.annotations("pair"), free(world)) == ({}, [100, 80, 60, 40])


async def test_without_its_choice_a_claim_is_held_wherever_a_replica_may_go(world):
    await selected(world)
    world.node("b", 80, snapshot=70)
    await world.written()
    assert free(world) == [70, 10, 30, 10]


async def test_a_failed_write_frees_the_room_shows_in_the_reason_and_is_tried_again(world):
    pod = world.pod("p", "pair")
    await world.pipeline.filter(pod, NODES)
    world.client.failures = [None, ApiError(HTTPStatus.FORBIDDEN, "cannot patch claims")]
    assert (await world.written(), await world.woken()) == ({}, ["p"])
    assert "which failed: cannot patch claims" in (await world.pipeline.filter(pod, NODES)).parked
    assert (await world.written(), free(world)) == ({}, [100, 80, 60, 40])
    world.advance(1)
    assert (await world.woken(), await chosen(world, pod)) == (["p"], "a,b")


async def test_nothing_is_written_over_a_node_that_was_selected_meanwhile(world):
    await world.pipeline.filter(world.pod("p", "pair"), NODES)
    world.write(
        merged(world.get(CLAIM, "pair"), {"metadata": {"annotations": {SELECTED_NODE: "c"}}})
    )
    assert await world.written() == {}


async def test_a_conflict_is_read_again(world):
    world.client.failures = [None, ApiError(HTTPStatus.CONFLICT, "modified")]
    assert await chosen(world, world.pod("p", "pair")) == "a,b"
    assert "resourceVersion" in world.client.patched[0][1]["metadata"]


async def test_pods_that_share_a_claim_take_turns(world):
    one, two = world.pod("one", "pair"), world.pod("two", "pair", affinity=NOT_D)
    assert [await chosen(world, one), await chosen(world, two, ["c"])] == ["a,b", "a,b"]
    assert await world.woken() == ["one"]
    world.delete("Pod", "one")
    world.advance(1)
    assert (await world.woken(), await chosen(world, two, ["c"])) == (["two"], "a,c")


async def test_a_pod_that_can_follow_the_other_s_choice_does(world):
    await chosen(world, world.pod("one", "pair"))
    two = world.pod("two", "pair", affinity=NOT_D)
    assert (await world.pipeline.filter(two, ["b", "c"])).passed == ["b"]


async def test_a_nominee_s_claim_is_written_while_its_victims_leave(world):
    pod = world.pod("p", "pair")
    assert await world.pipeline.preempt(pod, ["c"]) == ["c"]
    world.patch("Pod", "p", status={"nominatedNodeName": "c"})
    await world.written()
    assert (await world.pipeline.filter(pod, ["c"])).passed == ["c"]
    assert free(world) == [70, 80, 30, 40]


async def test_a_claim_that_joins_a_smaller_group_keeps_its_node(world):
    world.bound("old", ["d"], group="g")
    world.add(volume_group("g", ["old"], ["d"]))
    assert await chosen(world, world.pod("p", "old", "pair")) == "a,d"


async def test_the_claim_with_fewer_replicas_goes_first_and_founds_the_group(world):
    world.claim("log", 5)
    pod = world.pod("p", "pair", "log")
    assert await chosen(world, pod, ["b"]) == "a,b"
    assert (world.annotations("log"), free(world)) == ({SELECTED_NODE: "b"}, [70, 45, 60, 40])
    assert await world.woken() == []
    world.add(volume_group("g", ["log"], ["b"]))
    world.add(local_volume(volume_of("log"), 5 * GIB, ["b"], group="g"))
    assert await world.woken() == ["p"]
    assert (await world.pipeline.filter(pod, ["b"])).passed == ["b"]


@pytest.mark.parametrize("apart", [False, True])
async def test_pods_whose_node_we_select_go_one_at_a_time(world, apart):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": ZONE}
    spec = {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}} if apart else {}
    for name in "pq":
        world.claim(f"{name}-log", 1)
        world.claim(f"{name}-data", 1, "mirrored")
    first, second = (world.pod(n, f"{n}-log", f"{n}-data", **spec) for n in "pq")
    await world.pipeline.filter(first, ["a"])
    assert ("another such pod is ahead" in world.judge(pod=second, nodes=["b"]).parked) is apart
    assert "another such pod is ahead" in (await world.pipeline.filter(second, ["a"])).parked
    world.delete("Pod", "p")
    assert await world.woken() == ["q"]


@pytest.mark.parametrize("forged", ["", "a", "c,d", "a,a", "a,b,c,d,e", "a," + "x" * 2000])
def test_a_record_that_the_controller_would_not_keep_to_is_ignored(world, forged):
    world.annotate("pair", {CHOSEN: forged, SELECTED_NODE: "a"})
    assert free(world) == [70, 50, 30, 10]


MEMBER = {"labels": {"app": "db"}}


@pytest.mark.parametrize(
    "rule",
    [
        {"affinity": never_beside("db", ZONE)},
        {"topologySpreadConstraints": spread_over("db", ZONE, "DoNotSchedule")},
    ],
    ids=["anti-affinity", "spread"],
)
async def test_a_member_s_mirror_stays_in_its_zone_if_members_divide_the_zones(world, rule):
    for name, zone in zip(NODES, "xyyx", strict=True):
        world.patch("Node", name, metadata={"labels": {ZONE: zone}})
    assert await chosen(world, world.pod("p", "pair", **MEMBER, **rule)) == "a,d"


@pytest.mark.parametrize("sibling", ["runs", "is on its way"])
async def test_members_that_repel_each_other_keep_off_each_other_s_mirrors(world, sibling):
    member = {**MEMBER, "affinity": never_beside("db", HOSTNAME)}
    world.nodes(1000, ["a", "b"])
    if sibling == "runs":
        world.bound("first", ["a", "b"])
        world.pod("first", "first", nodeName="a", **member)
    else:
        world.claim("first", 1, "mirrored")
        assert await chosen(world, world.pod("first", "first", **member), claim="first") == "a,b"
    offered = NODES[1:] if sibling == "runs" else NODES
    assert await chosen(world, world.pod("p", "pair", **member), offered) == "c,d"


async def test_a_mirror_avoids_a_node_without_the_cpu_for_its_pod(world):
    world.pod("hog", cpu="64", nodeName="b")
    assert await chosen(world, world.pod("p", "pair"), ["a"]) == "a,c"
