import asyncio

from extender.kube.events import REPEAT_AFTER, EventPoster, Notice
from extender.kube.resources import PODS
from extender.pods.volumes.reservations.reports import PINNED_CHECK_INTERVAL
from extender.sandbox import objects
from tests.support.waiting import eventually
from tests.support.world import NODES, World


def elect(world, holder):
    metadata = {"namespace": "system", "name": "lease"}
    world.show({"kind": "Lease", "metadata": metadata, "spec": {"holderIdentity": holder}})


async def test_only_the_leader_wakes_pods_and_releases_paths():
    world = World(lease="system/lease", scheduler_host="us")
    elect(world, "us_1")
    world.claim("data", 1)
    await world.pipeline.filter(world.pod("p", "data"), NODES)
    elect(world, "them_2")
    world.nodes()
    world.pod("old", nodeName="a")
    recorded = ["constraint.ciena.com/remove-underlay_path"]
    world.patch("Pod", "old", metadata={"finalizers": recorded, "deletionTimestamp": "now"})
    world.advance(60)
    assert (await world.woken(), world.service.policies.releases.tasks) == ([], set())
    assert (world.service.not_ready(), world.metric("extender_leading")) == ("", 0)

    elect(world, "us_3")
    assert await world.woken() == ["p"]
    world.advance(1)
    assert len(world.service.policies.releases.tasks) == 1
    await world.service.policies.close()


def test_old_caches_fail_closed():
    world = World(max_cache_age="60s")
    world.advance(60)
    assert world.service.cannot_answer() == ""
    world.advance(1)
    assert "cut off" in world.service.not_ready()
    assert world.metric("extender_cache_age_seconds", kind="Pod") == 61


def test_a_claim_that_stays_pinned_gets_an_event(world):
    world.node("a", 5, other=4)
    world.add(objects.node("a"))
    world.claim("data", 5)
    world.select("data", "a")
    world.advance(1)
    assert (world.metric("extender_pinned_claims"), world.notices) == (1, [])
    world.advance(PINNED_CHECK_INTERVAL)
    assert [(each.key, each.reason) for each in world.notices] == [("default/data", "ClaimPinned")]
    world.node("a", 5)
    assert world.metric("extender_pinned_claims") == 0


async def test_refusals_are_counted_by_rule_and_a_refused_preemption_is_explained(world):
    world.nodes()
    world.claim("huge", 50)
    pod = world.pod("p", "huge")
    await world.pipeline.filter(pod, [*NODES, "diskless"])
    assert [
        world.metric("extender_refusals_total", rule=rule) for rule in ("capacity", "node")
    ] == [1, 1]
    await world.pipeline.preempt(pod, NODES)
    assert "would not help: 3 node(s) refused claim huge: not enough" in world.notices[0].message


async def test_one_object_gets_one_event_per_reason_for_a_while(world):
    poster = EventPoster(world.client, world.clock)
    for reason, seconds in [("First", 0), ("First", 0), ("Second", REPEAT_AFTER), ("First", 0)]:
        poster.warn(Notice(PODS, "default/p", "uid", reason, "text"))
        world.clock.now += seconds
    posting = asyncio.create_task(poster.run())
    await eventually(lambda: len(world.client.created) == 3)
    posting.cancel()
    assert [event["reason"] for _, event in world.client.created] == ["First", "Second", "First"]
