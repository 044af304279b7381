"""Nominations, with the test in kube-scheduler's part."""

import asyncio
from http import HTTPStatus

import pytest

from extender.kube.client import ApiError
from extender.pods.sampling import ahead
from extender.pods.sampling.nominations import CYCLE_END, LATE_CLEAR, LIFETIME, PAUSE_IF_FORBIDDEN
from extender.pods.sampling.offers import Offers, default_sample
from extender.pods.sampling.search import LAPS, MISSED, TRIES_IN_A_ROW
from extender.sandbox import objects

SAMPLE = [f"bare{number}" for number in range(100)]


@pytest.fixture(autouse=True)
def large_cluster(world):
    world.add(*map(objects.node, [*SAMPLE, "bare100"]))


def with_room(world, *names):
    for name in names:
        world.add(objects.node(name))
        world.node(name)


def waiting_pod(world, name, **spec):
    world.claim(name, 1)
    world.pod(name, name, **spec)


def nomination(world, name="p"):
    return world.get("Pod", name).get("status", {}).get("nominatedNodeName")


async def fails_on_a_sample(world, name="p"):
    """One cycle, which clears the pod's nomination. Returns the next one."""
    await world.pipeline.filter(world.context.pods.get(f"default/{name}"), SAMPLE)
    if nomination(world, name):
        world.patch("Pod", name, status={"nominatedNodeName": None})
    await world.woken()
    return nomination(world, name)


async def after(world, seconds):
    world.advance(seconds)
    await asyncio.gather(*world.pipeline.nominations.writes.values())
    await world.woken()


@pytest.mark.parametrize(("nodes", "size"), [(200, 100), (1000, 420), (5000, 500), (10_000, 500)])
def test_the_size_of_the_default_sample(nodes, size):
    assert default_sample(nodes) == size


def test_an_offer_is_whole_if_it_is_small_or_a_larger_one_was_just_seen(world):
    world.add(*(objects.node(f"more{number}") for number in range(899)))
    offers = Offers(world.context)
    sizes = [99, 100, 420, 600, 1000]
    assert [size for size in sizes if offers.may_be_sample("a", size)] == [100, 420, 600]
    offers.note("a", 900)
    assert [size for size in sizes if offers.may_be_sample("a", size)] == [420]
    assert (offers.are_whole("a"), offers.are_whole("b")) == (True, False)
    world.advance(61)
    assert offers.may_be_sample("a", 600)


async def test_a_pod_that_fits_elsewhere_is_told_so_and_evicts_nobody(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    pod = world.context.pods.get("default/p")
    assert set((await world.pipeline.filter(pod, SAMPLE)).refused.values()) == {MISSED.reason}
    assert await world.pipeline.preempt(pod, ["a"]) == []


async def test_each_node_is_tried_once_a_lap_and_laps_grow(world):
    with_room(world, "a", "b")
    waiting_pod(world, "p")
    for pause in (LAPS.first, 2 * LAPS.first):
        tried = [
            nomination(world) or await fails_on_a_sample(world),
            await fails_on_a_sample(world),
        ]
        assert (sorted(tried), await fails_on_a_sample(world)) == (["a", "b"], None)
        await after(world, pause - 1)
        assert not nomination(world)
        await after(world, pause)


async def test_a_long_run_of_rejections_ends(world):
    with_room(world, *(f"n{number}" for number in range(40)))
    waiting_pod(world, "p")
    tried = []
    while node := await fails_on_a_sample(world):
        tried.append(node)
        world.advance(0.1)
    assert len(set(tried)) == len(tried) == TRIES_IN_A_ROW


async def test_a_node_that_two_were_nominated_for_is_tried_again_alone(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    waiting_pod(world, "q")
    assert [await fails_on_a_sample(world, name) for name in "pq"] == ["a", "a"]
    assert await fails_on_a_sample(world, "p") is None
    world.delete("Pod", "q")
    await world.woken()
    assert nomination(world) == "a"
    assert await fails_on_a_sample(world, "p") is None


async def test_a_nomination_that_is_never_tried_ends(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"
    await after(world, LIFETIME - 1)
    assert nomination(world) == "a"
    await after(world, 1)
    assert not nomination(world)


async def cleared(world):
    """With no call to filter. Returns the nomination that the pod then has."""
    world.patch("Pod", "p", status={"nominatedNodeName": None})
    await after(world, 0)
    return nomination(world)


@pytest.fixture
async def just_nominated(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"


async def test_a_nomination_that_the_cycle_before_it_clears_is_restored_once(world, just_nominated):
    assert [await cleared(world), await cleared(world)] == ["a", None]
    assert world.metric("extender_nominations_total", cause="sample") == 1


async def test_a_restored_nomination_ends_as_after_a_failed_cycle(world, just_nominated):
    await cleared(world)
    await after(world, CYCLE_END - 1)
    assert nomination(world) == "a"
    await after(world, 1)
    assert not nomination(world)


async def test_a_nomination_that_is_cleared_later_stays_so(world, just_nominated):
    await after(world, LATE_CLEAR)
    assert await cleared(world) is None


async def test_a_restoring_write_leaves_a_preemption_s_nomination_alone(world, just_nominated):
    world.patch("Pod", "p", status={"nominatedNodeName": None})
    world.write(objects.merged(world.get("Pod", "p"), {"status": {"nominatedNodeName": "other"}}))
    await after(world, 0)
    await after(world, LIFETIME)
    assert nomination(world) == "other"


async def test_the_search_goes_on_if_the_restoring_write_fails(world, just_nominated):
    world.client.failures.append(ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "etcd is away"))
    assert await cleared(world) is None
    await after(world, 0)
    assert await fails_on_a_sample(world) == "a"


async def test_a_retry_that_still_shows_an_ended_nomination_does_not_end_the_search(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"
    stale = world.context.pods.get("default/p")
    assert await fails_on_a_sample(world) is None
    await world.pipeline.filter(stale, SAMPLE)
    await world.woken()
    await after(world, LAPS.last)
    assert nomination(world) == "a"


async def test_a_preemption_s_nomination_is_left_alone(world):
    with_room(world, "a", "b")
    waiting_pod(world, "p")
    world.patch("Pod", "p", status={"nominatedNodeName": "b"})
    await world.pipeline.filter(world.context.pods.get("default/p"), SAMPLE)
    await after(world, 10 * LIFETIME)
    assert nomination(world) == "b"
    assert world.metric("extender_nominations_total", cause="sample") == 0


@pytest.mark.parametrize("theirs", ["a", "other"])
async def test_a_preemption_that_overtakes_our_write_keeps_its_nomination(world, theirs):
    with_room(world, "a")
    waiting_pod(world, "p")
    await world.pipeline.filter(world.context.pods.get("default/p"), SAMPLE)
    world.write(objects.merged(world.get("Pod", "p"), {"status": {"nominatedNodeName": theirs}}))
    await after(world, 0)
    await after(world, LIFETIME)
    assert nomination(world) == theirs


async def test_without_the_permission_the_pod_is_woken_for_another_sample(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    await world.pipeline.filter(world.context.pods.get("default/p"), SAMPLE)
    world.client.failures.append(
        ApiError(HTTPStatus.FORBIDDEN, 'cannot patch resource "pods/status"')
    )
    assert await world.woken() == ["p"]
    assert await fails_on_a_sample(world) is None
    await after(world, PAUSE_IF_FORBIDDEN)
    assert nomination(world) == "a"


async def test_only_so_many_nominations_wait_ahead_of_kube_scheduler(world, monkeypatch):
    monkeypatch.setattr(ahead, "WINDOW", 2)
    with_room(world, "a")
    for name in "pqr":
        waiting_pod(world, name)
    await world.pipeline.ahead.work_off()
    assert [nomination(world, name) for name in "pqr"] == ["a", "a", None]
    await world.pipeline.filter(world.context.pods.get("default/p"), ["a"])
    world.advance(0)
    await world.pipeline.ahead.work_off()
    assert nomination(world, "r") == "a"
