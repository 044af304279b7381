import asyncio

import pytest

from extender.kube.client import UNREACHABLE, ApiError
from extender.pods.framework.plugin import BindError
from extender.sandbox import objects
from extender.sandbox.objects import BIND_COMPLETED, GIB, merged
from tests.support.world import NODES, PREFER_A, World


async def ask(world, claim, gib=15, nodes=NODES, storage_class="hdd", **spec):
    world.claim(claim, gib, storage_class)
    return await world.pipeline.filter(world.pod(claim, claim, **spec), nodes)


async def test_filter_waits_for_a_hold_to_settle_and_looks_again(world):
    world.nodes()
    await ask(world, "first")
    second = asyncio.create_task(ask(world, "second"))
    await asyncio.sleep(0)
    assert not second.done()
    world.select("first", "a")
    assert (await second).passed == ["b", "c"]


async def test_it_waits_a_second_at_most_and_never_twice_for_one_hold(world, waits):
    world.nodes()
    await ask(world, "stuck")
    answers = [await ask(world, name) for name in ("second", "third")]
    assert ["the room is held" in each.parked for each in answers] == [True] * 2
    assert waits.timeouts == [1]


async def test_the_second_is_shared_by_all_its_waits(world, waits):
    world.node("a", 20)
    for name in "uvwxyz":
        await ask(world, name, 1)
    waits.steps = [lambda name=name: world.select(name, "elsewhere") for name in "uvwxyz"]
    assert (await ask(world, "large", 20)).parked
    assert waits.timeouts == [1, 0.75, 0.5, 0.25]


async def test_it_does_not_wait_for_replica_holds(world, waits):
    world.nodes()
    await ask(world, "pair", storage_class="mirrored")
    assert (await ask(world, "second")).parked
    assert waits.timeouts == []


async def test_only_a_pod_with_soft_wishes_waits_when_some_node_passes(world, waits):
    world.nodes()
    await ask(world, "first", nodes=["a"])
    assert (await ask(world, "plain", nodes=["a", "b"])).passed == ["b"]
    assert waits.timeouts == []
    waits.steps = [lambda: world.delete("PersistentVolumeClaim", "first")]
    assert (await ask(world, "wishful", affinity=PREFER_A)).passed == ["a", "c"]
    assert len(waits.timeouts) == 2
    assert world.metric("extender_soft_wishes_narrowed_total") == 1


async def test_objects_that_the_watch_has_not_shown_are_read_directly(world):
    world.nodes()
    world.add(objects.local_volume("lv", GIB, ["b"]))
    world.write(objects.bound_claim("old", GIB, "pv"))
    world.write(objects.persistent_volume("pv", GIB, handle="lv"))
    world.write(objects.storage_class("fresh", poolClass="SSD"))
    world.write(objects.claim("new", "1Gi", "fresh"))
    assert (await world.pipeline.filter(world.pod("p", "old"), NODES)).passed == ["b"]
    refused = (await world.pipeline.filter(world.pod("q", "new"), NODES)).refused
    assert "no SSD pool" in refused["a"]

    world.client.reads.clear()
    await world.pipeline.filter(world.pod("r", "old", "new"), NODES)
    assert world.client.reads == []


async def test_what_cannot_be_found_parks_the_pod_until_it_shows(world):
    world.add(objects.bound_claim("old", GIB, "pv"))
    for claim, words in [("nowhere", "claim default/nowhere"), ("old", "PersistentVolume pv")]:
        result = await world.pipeline.filter(world.pod("p", claim), NODES)
        assert f"{words} has not been seen" in result.parked
    world.add(objects.persistent_volume("pv", GIB, driver="another"))
    assert await world.woken() == ["p"]


async def test_a_class_that_cannot_be_checked_is_not_taken_for_another_driver_s(world):
    world.claim("data", 1, "unseen")
    world.client.failures = [ApiError(UNREACHABLE, "connection refused")]
    assert (
        "connection refused" in (await world.pipeline.filter(world.pod("p", "data"), NODES)).parked
    )


async def test_preempt_keeps_only_nodes_where_the_pod_could_run(world):
    world.nodes()
    world.bound("data", ["b"])
    world.claim("huge", 50)
    assert await world.pipeline.preempt(world.pod("pinned", "data"), NODES) == ["b"]
    assert await world.pipeline.preempt(world.pod("huge", "huge"), NODES) == []
    assert await world.pipeline.preempt(world.pod("plain"), NODES) == NODES


async def test_bind_refuses_a_node_away_from_a_volume_matched_since_filter(world):
    world.nodes()
    await ask(world, "data")
    world.write(objects.local_volume("static", GIB, ["b"]))
    world.write(objects.persistent_volume("static", GIB))
    matched = {"metadata": {"annotations": BIND_COMPLETED}, "spec": {"volumeName": "static"}}
    world.write(merged(world.get("PersistentVolumeClaim", "data"), matched))

    with pytest.raises(BindError, match="claim data: no replica"):
        await world.service.binder.bind("default/data", "uid-data", "a")
    assert (world.client.created, dict(world.context.ledger.tentative)) == ([], {})
    await world.service.binder.bind("default/data", "uid-data", "b")
    assert [body["target"]["name"] for _, body in world.client.created] == ["b"]


async def test_preempt_waits_once_even_for_replica_holds_and_evicts_for_none(world, waits):
    world.nodes()
    await ask(world, "pair", storage_class="mirrored")
    world.claim("urgent", 15)
    pod = world.pod("urgent", "urgent")
    assert [await world.pipeline.preempt(pod, NODES) for _ in range(2)] == [[], []]
    assert waits.timeouts == [1]


async def test_a_shortlist_passes_and_holds_only_the_best_nodes():
    world = World(shortlist=2)
    for name, size in zip("abcd", (20, 28, 1, 24), strict=True):
        world.node(name, size)
    result = await ask(world, "first", nodes=list("abcd"))
    assert (result.passed, list(result.refused)) == (["b", "d"], ["c"])
    assert (await ask(world, "second", nodes=list("abcd"))).passed == ["a"]


async def test_a_shortlist_rotates_ties_and_spares_other_pods():
    world = World(shortlist=2)
    nodes = list("abcdef")
    world.nodes(20, nodes)
    world.bound("data", nodes)
    rounds = [(await world.pipeline.filter(world.pod("p", "data"), nodes)).passed for _ in range(3)]
    assert rounds == [["a", "b"], ["c", "d"], ["e", "f"]]
    world.delete("Pod", "p")
    for pod in (world.pod("plain"), world.pod("wishful", "data", affinity=PREFER_A)):
        assert (await world.pipeline.filter(pod, nodes)).passed == nodes


@pytest.mark.parametrize(
    ("name", "nodes", "seconds", "expected"),
    [
        ("p", ["a", "b"], 0, [4, 10]),
        ("p", ["a", "b"], 1, [10, 6]),
        ("p", ["b", "a"], 0, [6, 10]),
        ("other", ["a", "b"], 0, [10, 6]),
    ],
)
async def test_only_the_same_cycle_is_scored_from_what_filter_saw(
    world, name, nodes, seconds, expected
):
    world.node("a", 10)
    world.node("b", 20)
    world.claim("data", 1)
    await world.pipeline.filter(world.pod("p", "data"), ["a", "nowhere", "b"])
    world.node("a", 30)
    world.node("added", 30)
    world.advance(seconds)
    assert list(await world.pipeline.prioritize(world.pod(name, "data"), nodes)) == expected
