"""Nominations, with the test in kube-scheduler's part."""

import asyncio
from http import HTTPStatus

import pytest

from extender.kube.client import ApiError
from extender.pods.scheduling import early_nominator
from extender.pods.scheduling.nominator import CYCLE_END, LIFETIME, MOST_REJECTIONS, ROUNDS
from extender.pods.scheduling.sample_sizes import SampleSizes
from extender.pods.scheduling.search import MISSED, MOST_IMPROVEMENTS
from extender.pods.scheduling.waker import PREEMPT_FOLLOWS
from extender.sandbox import objects
from tests.support.wishes import HOSTNAME, TAINT, avoiding, preferring
from tests.support.world import nominated_by

SAMPLE = [f"bare{number}" for number in range(100)]
REFUSED = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}


@pytest.fixture(autouse=True)
def large_cluster(world):
    world.add(*map(objects.node, [*SAMPLE, "bare100"]))


def with_room(world, *names, gib=20, cpu="64"):
    for name in names:
        world.add(objects.node(name, cpu))
        world.node(name, gib)


def waiting_pod(world, name, gib=1, **spec):
    world.claim(name, gib)
    world.pod(name, name, **spec)


def cached(world, name="p"):
    return world.context.pods.get(f"default/{name}")


def nomination(world, name="p"):
    return world.get("Pod", name).get("status", {}).get("nominatedNodeName")


async def fails_on_a_sample(world, name="p", sample=SAMPLE):
    """One cycle, which clears the pod's nomination. Returns the next one."""
    assert not (await world.pipeline.filter(cached(world, name), sample)).passed
    if nomination(world, name):
        world.nominate(name, None)
    await world.woken()
    return nomination(world, name)


async def after(world, seconds):
    world.advance(seconds)
    await world.woken()
    world.advance(CYCLE_END)
    await asyncio.gather(*world.pipeline.nominator.clearing.values())


def test_an_offer_is_whole_if_it_is_small_or_a_larger_one_was_just_seen(world):
    world.add(*(objects.node(f"more{number}") for number in range(899)))
    sizes = SampleSizes(world.context)
    offers = [99, 100, 420, 100, 420, 1000]
    assert [sizes.note_offer("a", size) for size in offers] == [0, 1, 1, 0, 1, 0]
    assert (sizes.expected_share("a"), sizes.expected_share("b")) == (1, 0.1)
    world.advance(61)
    assert sizes.note_offer("a", 600)


async def test_a_pod_that_fits_elsewhere_is_told_so_and_evicts_nobody(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    refused = (await world.pipeline.filter(cached(world), SAMPLE)).refused
    assert set(refused.values()) == {MISSED.reason}
    assert await world.pipeline.preempt(cached(world), ["a"]) == []


@pytest.mark.parametrize(("gib", "expected"), [(95, None), (80, "large")])
async def test_only_a_clearly_better_pool_is_worth_a_nomination(world, gib, expected):
    with_room(world, "large", gib=100)
    with_room(world, "offered", gib=gib)
    waiting_pod(world, "p")
    result = await world.pipeline.filter(cached(world), ["offered", *SAMPLE[1:]])
    await world.woken()
    assert (result.passed or None, nomination(world)) == (
        None if expected else ["offered"],
        expected,
    )


async def test_a_pod_without_claims_gets_the_node_that_it_prefers(world):
    world.pod("p", affinity=preferring("bare100"))
    assert await fails_on_a_sample(world) == "bare100"
    assert (await world.pipeline.filter(cached(world), ["bare100"])).passed == ["bare100"]


async def test_a_nominated_node_that_has_become_a_poor_choice_is_refused(world):
    with_room(world, "a", gib=100)
    with_room(world, "b", gib=50)
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"
    world.node("a", 100, other=90)
    assert not (await world.pipeline.filter(cached(world), ["a"])).passed
    assert await fails_on_a_sample(world) == "b"


async def test_an_offer_of_a_node_that_we_no_longer_nominate_is_not_taken_for_all_there_is(world):
    with_room(world, "a", gib=100)
    with_room(world, "b", gib=50)
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"
    kube_schedulers_copy = cached(world)
    world.node("a", 100, other=90)
    for _ in range(2):
        assert not (await world.pipeline.filter(kube_schedulers_copy, ["a"])).passed


async def test_siblings_are_nominated_for_different_nodes(world):
    with_room(world, "large", gib=1200)
    with_room(world, "a", "b", gib=1000)
    owner = {"ownerReferences": [{"kind": "StatefulSet", "uid": "db", "controller": True}]}
    for name in "pqr":
        waiting_pod(world, name)
        world.patch("Pod", name, metadata=owner)
    nodes = [await fails_on_a_sample(world, name) for name in "pqr"]
    assert (nodes[0], sorted(nodes[1:])) == ("large", ["a", "b"])


async def test_a_pod_waits_to_learn_whether_its_sibling_took_the_sample_s_only_good_node(world):
    with_room(world, "a", "b", "c", gib=1000)
    for name in "pq":
        waiting_pod(world, name, labels={"app": "db"}, affinity=avoiding("db", HOSTNAME))
    assert (await world.pipeline.filter(cached(world), [*SAMPLE, "a", "b"])).passed == ["a", "b"]
    parked = (await world.pipeline.filter(cached(world, "q"), [*SAMPLE, "bare100", "a"])).parked
    assert "would rather avoid is being placed" in parked
    world.select("p", "a")
    assert "q" in await world.woken()
    assert nomination(world, "q") in ("b", "c")


@pytest.mark.parametrize(
    ("obstruct", "clear"),
    [
        (
            lambda w: w.pod("hog", nodeName="a", cpu="1"),
            lambda w: w.delete("Pod", "hog"),
        ),
        (
            lambda w: w.patch("Node", "a", spec={"taints": [TAINT]}),
            lambda w: w.patch("Node", "a", spec={"taints": []}),
        ),
        (lambda w: w.delete("Node", "a"), lambda w: w.add(objects.node("a"))),
    ],
    ids=["busy", "tainted", "deleted"],
)
async def test_a_node_that_kube_scheduler_would_reject_is_neither_nominated_nor_kept(
    world, obstruct, clear
):
    with_room(world, "a", cpu="1")
    obstruct(world)
    waiting_pod(world, "p", 15, cpu="1")
    await world.pipeline.early_nominator.work_off()
    assert await fails_on_a_sample(world) is None
    await after(world, PREEMPT_FOLLOWS)
    world.claim("rival", 15)
    assert (world.client.patched, world.passing("rival", nodes=["a"])) == ([], ["a"])
    clear(world)
    await world.woken()
    assert nomination(world) == "a"


@pytest.mark.parametrize("scarce", [{"gib": 15}, {"cpu": "1"}], ids=["room", "CPU"])
async def test_the_only_room_is_kept_from_the_refusal_on(world, scarce):
    with_room(world, "a", cpu="1")
    waiting_pod(world, "high", priority=10, **scarce)
    waiting_pod(world, "low", **scarce)
    await world.pipeline.filter(cached(world, "high"), SAMPLE)
    assert not (await world.pipeline.filter(cached(world, "low"), ["a", *SAMPLE[1:]])).passed
    await world.woken()
    assert (nomination(world, "high"), nomination(world, "low")) == ("a", None)


async def test_a_higher_priority_takes_the_room_of_an_earlier_nominee(world):
    with_room(world, "a", cpu="1")
    waiting_pod(world, "low", 15, cpu="1")
    waiting_pod(world, "high", 15, cpu="1", priority=10)
    assert [await fails_on_a_sample(world, name) for name in ("low", "high")] == ["a", "a"]
    assert not (await world.pipeline.filter(cached(world, "low"), ["a"])).passed
    assert (await world.pipeline.filter(cached(world, "high"), ["a"])).passed == ["a"]


async def test_each_rejected_node_is_tried_once_a_round_and_rounds_grow(world):
    with_room(world, "a", "b")
    waiting_pod(world, "p")
    for pause in (ROUNDS.first, 2 * ROUNDS.first):
        tried = [
            nomination(world) or await fails_on_a_sample(world),
            await fails_on_a_sample(world),
        ]
        assert (sorted(tried), await fails_on_a_sample(world)) == (["a", "b"], None)
        await after(world, pause - CYCLE_END - 1)
        assert not nomination(world)
        await after(world, 1)


async def test_a_long_run_of_rejections_ends(world):
    with_room(world, *(f"n{number}" for number in range(40)))
    waiting_pod(world, "p")
    tried = []
    while node := await fails_on_a_sample(world):
        tried.append(node)
        world.advance(0.1)
    assert len(set(tried)) == len(tried) == MOST_REJECTIONS


async def test_a_pod_whose_better_nodes_are_rejected_takes_the_sample_s(world):
    with_room(world, *(f"n{number}" for number in range(10)), gib=100)
    with_room(world, "small")
    waiting_pod(world, "p")
    sample = ["small", *SAMPLE[1:]]
    for _ in range(MOST_IMPROVEMENTS):
        assert await fails_on_a_sample(world, sample=sample)
    assert (await world.pipeline.filter(cached(world), sample)).passed == ["small"]
    await after(world, 0)
    assert not nomination(world)


@pytest.fixture
async def just_nominated(world):
    with_room(world, "a")
    waiting_pod(world, "p")
    assert await fails_on_a_sample(world) == "a"


async def test_a_nomination_that_is_never_tried_ends(world, just_nominated):
    await after(world, LIFETIME - CYCLE_END - 1)
    assert nomination(world) == "a"
    await after(world, 1)
    assert not nomination(world)


async def test_one_that_the_pod_has_used_lasts_through_provisioning(world, just_nominated):
    await world.pipeline.filter(cached(world), ["a"])
    world.select("p", "a")
    for _ in range(3):
        await after(world, LIFETIME)
    assert nomination(world) == "a"


async def test_one_that_is_left_on_a_pod_bound_elsewhere_is_cleared(world, just_nominated):
    world.patch("Pod", "p", spec={"nodeName": "bare0"})
    await after(world, 0)
    assert not nomination(world)


async def cleared(world):
    """With no call to filter. Returns the nomination that the pod then has."""
    world.nominate("p", None)
    await after(world, 0)
    return nomination(world)


async def test_a_nomination_that_the_cycle_before_it_clears_is_restored_once(world, just_nominated):
    assert [await cleared(world), await cleared(world)] == ["a", None]


async def test_a_restoring_write_leaves_a_preemption_s_nomination_alone(world, just_nominated):
    world.nominate("p", None)
    world.write(objects.merged(world.get("Pod", "p"), {"status": {"nominatedNodeName": "other"}}))
    await after(world, 0)
    await after(world, LIFETIME)
    assert nomination(world) == "other"


async def test_a_write_that_fails_is_tried_again(world, just_nominated):
    world.client.failures.append(ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "etcd is away"))
    assert await cleared(world) is None
    await after(world, 0)
    assert nomination(world) == "a"


async def test_a_pod_whose_nominations_a_webhook_forbids_takes_the_sample_s_node(world):
    with_room(world, "large", gib=100)
    with_room(world, "small")
    waiting_pod(world, "p")
    sample = ["small", *SAMPLE[1:]]
    await world.pipeline.filter(cached(world), sample)
    world.client.failures.append(ApiError(HTTPStatus.FORBIDDEN, "a webhook denied the request"))
    assert await world.woken() == ["p"]
    assert (await world.pipeline.filter(cached(world), sample)).passed == ["small"]


async def test_a_retry_that_still_shows_an_ended_nomination_does_not_end_the_search(
    world, just_nominated
):
    stale = cached(world)
    assert await fails_on_a_sample(world) is None
    await world.pipeline.filter(stale, SAMPLE)
    await after(world, ROUNDS.first)
    assert nomination(world) == "a"


async def test_a_preemption_s_nomination_is_left_alone(world):
    with_room(world, "a", "b")
    waiting_pod(world, "p")
    world.nominate("p", "b")
    await world.pipeline.filter(cached(world), SAMPLE)
    await after(world, 10 * LIFETIME)
    assert nomination(world) == "b"
    assert world.metric("extender_nominations_total", cause="sample") == 0


@pytest.mark.parametrize("theirs", ["a", "other"])
async def test_a_preemption_that_overtakes_our_write_keeps_its_nomination(world, theirs):
    with_room(world, "a")
    waiting_pod(world, "p")
    await world.pipeline.filter(cached(world), SAMPLE)
    managed = {"managedFields": nominated_by("kube-scheduler")}
    overtaking = {"metadata": managed, "status": {"nominatedNodeName": theirs}}
    written = world.write(objects.merged(world.get("Pod", "p"), overtaking))
    await after(world, 0)
    world.show(written)
    await after(world, LIFETIME)
    assert nomination(world) == theirs


async def test_a_new_leader_moves_our_nomination_and_evicts_nobody(world):
    with_room(world, "a", "b", cpu="1")
    world.bound("p", ["a", "b"])
    world.pod("p", "p", cpu="1", priority=10)
    first = await fails_on_a_sample(world)
    world.pod("hog", nodeName=first, cpu="1")
    world.restart()
    assert (await world.pipeline.filter(cached(world), SAMPLE)).parked
    assert await world.pipeline.preempt(cached(world), [first]) == []
    await world.woken()
    assert {first, nomination(world)} == {"a", "b"}


@pytest.mark.parametrize("restart", [False, True])
async def test_a_node_is_nominated_for_its_victims_and_then_left_to_preemption(world, restart):
    with_room(world, "guarded", "weak", cpu="1")
    world.pod("peer", nodeName="guarded", cpu="1", priority=10)
    world.pod("victim", nodeName="weak", cpu="1")
    waiting_pod(world, "p", cpu="1", priority=10)
    assert await fails_on_a_sample(world) is None
    await after(world, PREEMPT_FOLLOWS)
    assert nomination(world) == "weak"
    await world.pipeline.filter(cached(world), SAMPLE)
    assert await world.pipeline.preempt(cached(world), ["weak"]) == ["weak"]
    world.patch("Pod", "victim", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"})
    world.patch("Pod", "p", status=REFUSED)
    if restart:
        world.restart()
    for _ in range(3):
        await after(world, LIFETIME)
    assert nomination(world) == "weak"


async def test_a_pod_that_any_sample_suits_does_not_speak_for_an_unlike_one(world):
    with_room(world, *SAMPLE, gib=10)
    with_room(world, "large", *(f"small{number}" for number in range(100)), gib=10)
    world.node("large", 20)
    for name, gib in (("first", 1), ("alike", 1), ("larger", 15)):
        waiting_pod(world, name, gib)
    await world.pipeline.early_nominator.work_off()
    await asyncio.sleep(0)
    assert [nomination(world, name) for name in ("first", "alike", "larger")] == [
        None,
        None,
        "large",
    ]


async def test_only_so_many_nominations_wait_ahead_of_kube_scheduler(world, monkeypatch):
    monkeypatch.setattr(early_nominator, "WINDOW", 2)

    async def nominations():
        await world.pipeline.early_nominator.work_off()
        await asyncio.sleep(0)
        return [nomination(world, name) for name in "pqr"]

    with_room(world, "a")
    for name in "pqr":
        waiting_pod(world, name)
    assert await nominations() == ["a", "a", None]
    await world.pipeline.filter(cached(world), ["a"])
    assert await nominations() == ["a", "a", "a"]
