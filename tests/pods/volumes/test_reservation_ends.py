"""Every promise of room ends or is reported. Each node has room for one 15 GiB claim."""

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Disks, Pool, disk_node, storage_node
from tests.support.world import NODES, World, volume_of

HOLD_TIMEOUT = 120
ERRORED = {"conditions": [{"type": "PodScheduled", "reason": "SchedulerError"}]}


@pytest.fixture
def world(world):
    world.nodes(20)
    world.claim("stuck", 15)
    world.claim("rival", 15)
    return world


def free_nodes(world, claim="rival"):
    return "".join(world.judge(claim).passed)


def stalled(world):
    """The causes in the Events, each of which the metric must count."""
    world.advance(1)
    notices = [each for each in world.notices if each.reason == "PromiseEnded"]
    assert world.metric("extender_stalled_claims") == len(notices)
    return {each.key: each.message.partition(": ")[2] for each in notices}


@pytest.mark.parametrize("restart", [None, list, reversed])
@pytest.mark.parametrize("storage_class", ["hdd", "mirrored", "thin", "raw"])
def test_a_claim_that_can_never_fit_takes_no_room(world, storage_class, restart):
    for node in NODES:
        world.add(storage_node(node, {"HDD": Pool(40 * GIB, thin_size=20 * GIB)}))
        world.add(disk_node(node, {"HDD": Disks([20 * GIB])}))
    world.claim("rival", 15, storage_class)
    world.claim("huge", 2048, storage_class)
    world.select("huge", "a")
    if restart:
        world.restart(restart)
    assert free_nodes(world) == "abc"
    assert stalled(world) == {"default/huge": "a has no pool or disk for 2Ti"}


def test_nor_does_the_volume_that_the_driver_cannot_place_for_it(world):
    world.add(objects.local_volume("huge", 2048 * GIB, ["a"], placed=False))
    assert free_nodes(world) == "abc"


def test_it_counts_once_the_pool_has_grown(world):
    world.claim("large", 30)
    world.select("large", "a")
    world.node("a", 40)
    assert (free_nodes(world), stalled(world)) == ("bc", {})


def test_a_node_that_someone_else_chose_is_charged_only_while_its_status_has_room(world):
    world.claim("small", 5)
    world.node("a", 20, other=10)
    world.select("stuck", "a")
    assert free_nodes(world, "small") == "abc"
    world.node("a", 20, other=2)
    assert free_nodes(world, "small") == "bc"


def test_a_node_that_we_passed_stays_charged_under_a_status_that_is_out_of_date(world):
    world.claim("small", 6)
    world.judge("stuck", hold=True)
    world.select("stuck", "a")
    world.node("a", 20, deleted=10)
    assert free_nodes(world, "small") == "bc"


@pytest.mark.parametrize("unplaced_volume", [False, True])
async def test_a_charge_ends_if_no_volume_is_placed_and_counts_again_if_one_is(
    world, unplaced_volume
):
    world.select("stuck", "a")
    if unplaced_volume:
        world.add(objects.local_volume(volume_of("stuck"), 15 * GIB, ["a"], placed=False))
    await world.pipeline.filter(world.pod("rival", "rival"), ["a"])
    world.advance(3 * HOLD_TIMEOUT - 2)
    assert (stalled(world), await world.woken()) == ({}, [])
    assert stalled(world) == {"default/stuck": "no volume was made on a within 3 holdTimeouts"}
    assert await world.woken() == ["rival"]
    world.add(objects.local_volume(volume_of("stuck"), 15 * GIB, ["a"]))
    assert (free_nodes(world), world.metric("extender_stalled_claims")) == ("bc", 0)


@pytest.mark.parametrize(("storage_class", "taken_for"), [("hdd", 0), ("mirrored", 1)])
def test_naming_a_node_again_by_hand_renews_nothing(world, storage_class, taken_for):
    world.claim("stuck", 15, storage_class)
    seen = []
    for turn in range(4):
        world.select("stuck", None)
        world.select("stuck", NODES[turn % 2])
        seen.append(len(free_nodes(world)))
        world.advance(HOLD_TIMEOUT)
    assert seen == [0] * taken_for + [2] * (3 - taken_for) + [3]


def test_a_node_that_we_pass_again_is_charged_afresh(world):
    world.select("stuck", "a")
    world.advance(3 * HOLD_TIMEOUT)
    world.select("stuck", None)
    world.judge("stuck", hold=True)
    world.select("stuck", "b")
    assert free_nodes(world) == "ac"


async def retry_each_second(world, pod, seconds):
    """How many nodes the rival would get after each of the pod's attempts."""
    seen = []
    for _ in range(seconds):
        await world.pipeline.filter(pod, NODES)
        seen.append(len(free_nodes(world)))
        world.advance(1)
    return seen


@pytest.mark.parametrize("storage_class", ["hdd", "mirrored"])
async def test_repeated_filter_calls_do_not_extend_a_hold(world, storage_class):
    world.claim("stuck", 15, storage_class)
    seen = await retry_each_second(world, world.pod("stuck", "stuck"), 2 * HOLD_TIMEOUT - 20)
    assert seen == [0] * 106 + [3] * 114
    assert "went unused" in world.reason("stuck")
    assert "gave it no node within holdTimeout" in stalled(world)["default/stuck"]


async def test_after_its_rest_the_pod_is_woken_for_a_short_trial_on_one_node(world):
    pod = world.pod("stuck", "stuck")
    await retry_each_second(world, pod, 107)
    assert await world.woken() == []
    world.advance(HOLD_TIMEOUT)
    assert await world.woken() == ["stuck"]
    assert await retry_each_second(world, pod, 40) == [2] * 16 + [3] * 24


async def test_progress_wipes_the_slate(world):
    pod = world.pod("stuck", "stuck")
    await retry_each_second(world, pod, 107)
    world.advance(HOLD_TIMEOUT)
    (node,) = (await world.pipeline.filter(pod, NODES)).passed
    world.select("stuck", node)
    world.select("stuck", None)
    assert await retry_each_second(world, pod, 60) == [0] * 60
    assert world.metric("extender_stalled_claims") == 0


async def test_only_the_time_for_which_room_was_held_counts(world):
    pod = world.pod("stuck", "stuck")
    for _ in range(10):
        assert (await world.pipeline.filter(pod, NODES)).passed == NODES
        world.advance(1)
        await world.pipeline.filter(pod, ["diskless"])
        world.advance(HOLD_TIMEOUT)
    assert stalled(world) == {}


async def test_a_pod_whose_attempts_keep_failing_holds_one_node_and_not_all(world):
    world.pod("stuck", "stuck")
    world.patch("Pod", "stuck", status=ERRORED)
    assert await retry_each_second(world, world.context.pods.get("default/stuck"), 4) == [
        0,
        0,
        2,
        2,
    ]


async def test_replacing_the_pod_renews_the_hold_only_once(world):
    seen = []
    for number in range(8):
        await world.pipeline.filter(world.pod(f"p{number}", "stuck"), NODES)
        world.advance(HOLD_TIMEOUT / 4)
        world.delete("Pod", f"p{number}")
        seen.append(free_nodes(world))
    assert seen == [""] * 4 + ["abc"] * 4


def test_a_nomination_ends_if_its_victims_never_leave(world):
    world.pod("stuck", "stuck")
    world.patch("Pod", "stuck", status={"nominatedNodeName": "a"})
    world.advance(3 * HOLD_TIMEOUT - 1)
    assert free_nodes(world) == "bc"
    assert stalled(world) == {"default/stuck": "the pods that were evicted for it have not left a"}
    world.patch("Pod", "stuck", metadata={"labels": {"touched": "yes"}})
    assert free_nodes(world) == "abc"


def test_a_nomination_that_can_never_fit_takes_no_room(world):
    world.claim("huge", 2048)
    world.pod("huge", "huge")
    world.patch("Pod", "huge", status={"nominatedNodeName": "a"})
    assert free_nodes(world) == "abc"


def test_a_tenant_cannot_prolong_the_quiet_period_by_naming_nodes():
    world = World(startup_quiet="1s")
    world.nodes()
    for name in ("toggled", "new"):
        world.claim(name, 1)
    for _ in range(4):
        world.select("toggled", None)
        world.select("toggled", "a")
        world.advance(0.3)
    assert world.passing("new") == NODES
