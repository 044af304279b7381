"""The one budget for waiting, and what becomes of a pod once it is spent."""

import pytest

from extender.engine.budget import FREE_WAIT
from extender.pods.scheduling.decider import SOFT_CONSTRAINT_LIMIT
from extender.pods.scheduling.wake_patches import NO_NODE
from extender.sandbox import objects
from tests.support.waiting import eventually
from tests.support.world import NODES, PREFER_A, World, scripted_waits


@pytest.fixture
def world():
    world = World(provider_budget="250ms")
    world.nodes()
    return world


@pytest.fixture
def spent(world):
    world.context.wait_budget.spend(1)


async def ask(world, name, gib=15, nodes=NODES, storage_class="hdd", **spec):
    world.claim(name, gib, storage_class)
    return await world.pipeline.filter(world.pod(name, name, **spec), nodes)


async def preempt(world, name, nodes=NODES):
    world.claim(name, 15)
    return await world.pipeline.preempt(world.pod(name, name), nodes)


async def test_a_convoy_shares_one_second_which_comes_back_at_a_tenth_of_real_time(world, waits):
    await ask(world, "pair", storage_class="mirrored")
    assert [await preempt(world, f"p{number}") for number in range(10)] == [[]] * 10
    assert waits.timeouts == [1]
    world.advance(5)
    assert world.metric("extender_wait_budget_seconds") == pytest.approx(0.5)
    await preempt(world, "later")
    assert waits.timeouts == [1, 0.5]
    assert world.metric("extender_parkings_total", rule="held") == 11


async def test_a_brief_wait_for_a_hold_is_free(world):
    waits = scripted_waits(world, each=FREE_WAIT * 0.8)
    world.node("a", 1000)
    await ask(world, "c0", 600, ["a"])
    world.context.wait_budget.spend(2)
    for number in range(50):
        waits.steps = [lambda number=number: world.delete("PersistentVolumeClaim", f"c{number}")]
        assert (await ask(world, f"c{number + 1}", 600, ["a"])).passed == ["a"]
    assert world.context.wait_budget.spent == 2


@pytest.mark.usefixtures("spent")
async def test_one_hold_gives_a_whole_crowd_one_free_wait(world, waits):
    await ask(world, "stuck")
    for number in range(20):
        assert "the room is held" in (await ask(world, f"p{number}")).parked
    assert waits.timeouts == [FREE_WAIT]


@pytest.mark.usefixtures("spent", "waits")
async def test_a_parked_pod_is_woken_by_the_answer_whichever_it_is(world):
    await ask(world, "first")
    for name, nodes in [("low", NODES), ("only-a", ["a"])]:
        await ask(world, name, nodes=nodes)
    assert (await ask(world, "high", priority=10)).refused.keys() == set(NODES)
    world.advance(60)
    assert await world.woken() == []
    world.select("first", "a")
    assert await world.woken() == ["high", "low", "only-a"]
    refusal = await ask(world, "only-a", nodes=["a"])
    assert (refusal.parked, "not enough free space" in refusal.refused["a"]) == ("", True)


async def test_the_start_up_quiet_period_parks_and_then_wakes():
    world = World(startup_quiet="1s")
    world.nodes()
    assert "has just started" in (await ask(world, "new")).parked
    world.advance(1)
    assert await world.woken() == ["new"]


@pytest.mark.usefixtures("spent", "waits")
async def test_a_pod_is_parked_until_its_peer_s_node_is_known(world):
    world.add(*map(objects.node, NODES))
    await world.pipeline.filter(world.pod("db", labels={"app": "db"}), NODES)
    near = {"rules": "[{name: topology-distance, limit: node}]", "peers": "app=db"}
    pod = world.pod("web", annotations=near)
    assert "a peer is being placed" in (await world.pipeline.filter(pod, NODES)).parked
    world.patch("Pod", "db", spec={"nodeName": "b"})
    assert await world.woken() == ["web"]
    assert (await world.pipeline.filter(pod, NODES)).passed == ["b"]


@pytest.mark.usefixtures("waits")
async def test_a_peer_that_is_retried_for_ever_is_waited_for_once(world):
    peer = world.pod("db", labels={"app": "db"})
    near = {"rules": "[{name: topology-distance}]", "peers": "app=db"}
    parked = []
    for _ in range(5):
        await world.pipeline.filter(peer, NODES)
        parked.append(bool(world.judge(annotations=near).parked))
        world.advance(4)
    assert parked == [True, True, True, False, False]


@pytest.mark.usefixtures("spent", "waits")
async def test_objects_are_read_between_the_cycles_once_the_budget_is_spent(world):
    world.write(objects.storage_class("fresh", poolClass="SSD"))
    assert "are being read" in (await ask(world, "new", storage_class="fresh")).parked
    await eventually(lambda: world.storage.classes.get("fresh"))
    assert await world.woken() == ["new"]
    assert "no SSD pool" in (await ask(world, "new", storage_class="fresh")).refused["a"]


@pytest.mark.usefixtures("spent", "waits")
async def test_a_pod_with_soft_wishes_is_parked_for_them_but_not_for_long(world):
    await ask(world, "first", nodes=["a"])
    assert "may prefer" in (await ask(world, "wishful", affinity=PREFER_A)).parked
    world.delete("PersistentVolumeClaim", "first")
    assert await world.woken() == ["wishful"]
    world.advance(SOFT_CONSTRAINT_LIMIT)
    await ask(world, "second", nodes=["a"])
    assert (await ask(world, "wishful", affinity=PREFER_A)).passed == ["b", "c"]


@pytest.mark.usefixtures("spent", "waits")
class TestEviction:
    @pytest.fixture(autouse=True)
    async def _parked_for_a(self, world, spent, waits):
        await ask(world, "first", nodes=["a"])
        assert (await ask(world, "urgent", nodes=["a"])).parked

    async def test_a_parked_pod_evicts_nobody(self, world):
        assert [await preempt(world, "urgent", ["b"]) for _ in range(2)] == [[], []]

    async def test_nor_when_its_node_came_free_since_filter(self, world):
        world.delete("PersistentVolumeClaim", "first")
        assert await world.woken() == ["urgent"]
        assert await preempt(world, "urgent", ["b"]) == []
        assert await world.woken() == ["urgent"]

    async def test_it_may_once_that_node_is_lost(self, world):
        await preempt(world, "urgent", ["b"])
        world.select("first", "a")
        assert await world.woken() == ["urgent"]
        assert not (await ask(world, "urgent", nodes=["a"])).parked
        assert await preempt(world, "urgent", ["b"]) == ["b"]


@pytest.mark.usefixtures("spent", "waits")
class TestPreemptorThatFilterNeverSaw:
    @pytest.fixture(autouse=True)
    async def _released(self, world, spent, waits):
        await ask(world, "first")
        assert await preempt(world, "urgent") == []
        assert [each.reason for each in world.notices] == ["PreemptionDeferred"]
        world.select("first", "a")

    async def test_it_is_woken_by_the_end_of_a_nomination(self, world):
        assert await world.woken() == ["urgent", "status", "status"]
        _, (_, begin), (_, end) = world.client.patched
        assert begin["status"] == {"nominatedNodeName": NO_NODE}
        assert [(step["op"], step.get("value")) for step in end] == [
            ("test", NO_NODE),
            ("remove", None),
        ]

    async def test_a_real_nomination_is_left_alone(self, world):
        world.patch("Pod", "urgent", status={"nominatedNodeName": "b"})
        assert await world.woken() == ["urgent"]
