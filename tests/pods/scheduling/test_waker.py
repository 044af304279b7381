import asyncio
from http import HTTPStatus

import pytest

from extender.engine.pacing import Backoff
from extender.engine.plugins import NodeFilter, PluginResult, Refusal
from extender.engine.worker import MAX_IN_FLIGHT, MAX_IN_FLIGHT_PER_TENANT
from extender.kube.client import ApiError
from extender.pods.cluster.pod import WAKE_ANNOTATION
from extender.pods.framework.plugin import PodPlugin
from extender.pods.scheduling.pending import UNSEEN_POD_LIMIT
from extender.pods.scheduling.waker import PATCH_GAP
from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.waiting import eventually
from tests.support.world import NODES, World, volume_of

UNSCHEDULABLE = {
    "conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]
}


async def refuse(world, name, claim=None, nodes=NODES, **spec):
    pod = world.pod(name, claim or name, **spec)
    result = await world.pipeline.filter(pod, nodes)
    assert result.refused.keys() == set(nodes)
    return pod


async def crowded(world, *names, **spec):
    """Every node is full, and each named pod waits for 15 GiB."""
    for node in NODES:
        world.node(node, 20, other=10)
    for name in names:
        world.claim(name, 15)
        await refuse(world, name, **spec)


def waiting(world):
    return world.metric("extender_waiting_pods")


CAUSES = {
    "free space": (
        lambda w: (w.node("a", 20, other=10), w.claim("data", 15)),
        lambda w: w.node("a", 20),
    ),
    "a free slot": (
        lambda w: (
            w.add(storage_node("a", {"HDD": Pool(GIB, slots=0)})),
            w.claim("data", 1),
        ),
        lambda w: w.node("a", 1),
    ),
    "a charge that ends": (
        lambda w: (w.claim("other", 15), w.select("other", "a"), w.claim("data", 15)),
        lambda w: w.select("other", None),
    ),
    "a nomination that ends": (
        lambda w: (
            w.claim("other", 15),
            w.pod("other", "other"),
            w.patch("Pod", "other", status={"nominatedNodeName": "a"}),
            w.claim("data", 15),
        ),
        lambda w: w.delete("Pod", "other"),
    ),
    "a ready snapshot": (
        lambda w: (
            w.bound("origin", ["a"]),
            w.snapshot("s", "origin", ["a"], ready=False),
            w.claim("data", 1, dataSource=objects.snapshot_source("s")),
        ),
        lambda w: w.patch("VolumeSnapshot", "s", status={"readyToUse": True}),
    ),
    "a ready clone source": (
        lambda w: (
            w.bound("origin", ["a"], state="Creating"),
            w.claim("data", 1, dataSource=objects.clone_source("origin")),
        ),
        lambda w: w.patch("LocalVolume", "lv-origin", status={"state": "Ready"}),
    ),
    "a finished migration": (
        lambda w: w.bound("data", ["a"], migrating=True),
        lambda w: w.patch("LocalVolume", "lv-data", metadata={"annotations": None}),
    ),
    "a detach": (
        lambda w: w.bound("data", ["a", "dead"], published="dead"),
        lambda w: w.patch("LocalVolume", "lv-data", status={"publishedNode": None}),
    ),
    "a node back online": (
        lambda w: (w.node("a", state="Offline"), w.bound("data", ["a"])),
        lambda w: w.node("a"),
    ),
    "a second node for replicas": (
        lambda w: w.claim("data", 1, "mirrored"),
        lambda w: w.node("not-offered"),
    ),
    "a new node": (lambda w: w.claim("data", 50), lambda w: w.node("new", 100)),
    "a mended class": (
        lambda w: (w.add(objects.storage_class("odd", poolClass="hdd")), w.claim("data", 1, "odd")),
        lambda w: w.add(objects.storage_class("odd")),
    ),
    "a mended object": (
        lambda w: (w.bound("data", ["a"]), w.patch("LocalVolume", "lv-data", spec={"thin": 1})),
        lambda w: w.patch("LocalVolume", "lv-data", spec={"thin": None}),
    ),
}


@pytest.mark.parametrize(("obstruct", "clear"), CAUSES.values(), ids=CAUSES)
async def test_a_pod_is_woken_once_by(world, obstruct, clear):
    world.node("a")
    obstruct(world)
    await refuse(world, "data", nodes=["a"])
    assert await world.woken() == []
    clear(world)
    assert await world.woken() == ["data"]
    world.node("a", 500)
    assert await world.woken() == []


async def test_the_patch_is_one_annotation_and_names_the_uid(world):
    await crowded(world, "pod")
    world.node("a")
    await world.woken()
    ((path, patch),) = world.client.patched
    stamp = patch["metadata"]["annotations"][WAKE_ANNOTATION]
    assert path == "/api/v1/namespaces/default/pods/pod"
    assert patch == {"metadata": {"uid": "uid-pod", "annotations": {WAKE_ANNOTATION: stamp}}}
    assert world.metric("extender_wakeups_total", cause="change") == 1


async def test_changes_that_cannot_help_wake_none_of_a_thousand(world):
    world.node("tainted", 1)
    await crowded(world, *(f"pod-{number}" for number in range(1000)))
    for beat in range(3):
        world.patch("LocalStorageNode", "a", status={"conditions": [{"lastUpdateTime": beat}]})
    assert world.waker.worker.step() == float("inf"), "a heartbeat costs not even a look"
    world.node("a", 20, other=6)
    world.node("b", 20, state="Maintain")
    world.node("tainted", 100)
    world.advance(3600)
    assert (await world.woken(), waiting(world)) == ([], 1000)


async def test_priority_goes_first_and_nobody_is_woken_for_room_already_taken(world):
    await crowded(world, "low")
    await crowded(world, "high", priority=10)
    world.node("a")
    world.waker.worker.step()
    await world.waker.worker.drain()
    assert [path.rpartition("/")[2] for path, _ in world.client.patched] == ["high"]
    assert (await world.pipeline.filter(world.pod("high", "high"), NODES)).passed == ["a"]
    assert await world.woken() == []
    world.delete("PersistentVolumeClaim", "high")
    assert await world.woken() == ["low"]


async def test_a_report_that_catches_up_with_a_charge_wakes_nobody(world):
    world.node("a")
    for name in ("first", "second"):
        world.claim(name, 15)
    world.select("first", "a")
    await refuse(world, "second", nodes=["a"])
    world.node("a", 20, **{volume_of("first"): 15})
    assert world.waker.worker.step() == float("inf")


async def test_a_node_that_only_preemption_offered_can_help_too(world):
    world.nodes()
    world.bound("data", ["a"], migrating=True)
    pod = await refuse(world, "data", nodes=["b", "c"])
    assert await world.pipeline.preempt(pod, ["a"]) == []
    assert await world.woken() == []
    world.bound("data", ["a"])
    assert await world.woken() == ["data"]


async def test_all_patches_share_one_bucket():
    world = World(wake_rate=2, wake_burst=3)
    await crowded(world, *"uvwxyz")
    world.node("a", 500)
    assert await world.woken() == ["u", "v", "w"]
    world.advance(1)
    assert await world.woken() == ["x", "y"]


async def test_a_failed_patch_is_tried_again_without_holding_up_others(world):
    await crowded(world, "one", "two")
    world.node("a", 500)
    world.client.failures = [ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "webhook down")]
    assert await world.woken() == ["two"]
    world.advance(0.2)
    assert await world.woken() == ["one"]


async def test_a_429_pauses_every_patch_for_as_long_as_it_asks(world):
    await crowded(world, "one", "two")
    world.node("a", 500)
    world.client.failures = [ApiError(HTTPStatus.TOO_MANY_REQUESTS, "slow down", retry_after=5)]
    assert await world.woken() == []
    world.advance(4.9)
    assert await world.woken() == []
    world.advance(1)
    assert await world.woken() == ["one", "two"]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"spec": {"nodeName": "a"}}, id="bound"),
        pytest.param({"status": {"phase": "Failed"}}, id="no longer Pending"),
        pytest.param({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, id="terminating"),
        pytest.param({"metadata": {"uid": "another"}}, id="replaced"),
        pytest.param(None, id="deleted"),
    ],
)
async def test_an_entry_goes_when_its_pod_is(world, changes):
    await crowded(world, "pod")
    assert waiting(world) == 1
    world.patch("Pod", "pod", **changes) if changes else world.delete("Pod", "pod")
    world.node("a")
    assert (waiting(world), await world.woken()) == (0, [])


async def test_a_pod_deleted_before_its_refusal_is_forgotten_too(world):
    await crowded(world)
    world.claim("late", 15)
    pod = world.pod("late", "late")
    world.delete("Pod", "late")
    await world.pipeline.filter(pod, NODES)
    assert waiting(world) == 1
    world.advance(UNSEEN_POD_LIMIT)
    assert waiting(world) == 0


async def test_the_map_is_bounded():
    world = World(max_waiting_pods=2)
    await crowded(world, "one", "two", "three")
    assert (waiting(world), world.metric("extender_waiting_pods_dropped_total")) == (2, 1)


async def test_a_restart_takes_over_our_profiles_unschedulable_pods(world):
    await crowded(world, "ours", "marked-late", "still-too-large")
    await crowded(world, "theirs", schedulerName="default-scheduler")
    world.claim("still-too-large", 50)
    for name in ("ours", "theirs", "still-too-large"):
        world.patch("Pod", name, status=UNSCHEDULABLE)
    world.node("a", 40)  # Also for marked-late, which may be in flight until it is marked.
    world.restart()
    assert await world.woken() == ["ours"]
    world.patch("Pod", "marked-late", status=UNSCHEDULABLE)
    assert await world.woken() == ["marked-late"]
    world.node("b", 100)
    assert await world.woken() == ["still-too-large"]


async def test_a_cause_that_cannot_be_watched_is_retried_until_the_tries_run_out():
    world = World(min_delay_on_failure="2s", max_delay_on_failure="3s", num_retries_on_failure=2)
    assert world.context.options.backoff == Backoff(2, 3, 2)

    class Unwatchable(PodPlugin):
        def assess(self, _pod, _offered):
            assessment = PluginResult()
            assessment.filters = [NodeFilter(world.context.index.nowhere(), Refusal("x", "no"))]
            assessment.retry_on_timer = True
            return assessment

    world.service.plugins[:] = [Unwatchable()]
    woken_at = []
    for second in range(20):
        woken_at += [second] * len(await world.woken())
        await refuse(world, "pod")
        world.advance(1)
    assert woken_at == [2, 5]
    assert [(each.key, each.reason) for each in world.notices] == [
        ("default/pod", "RetriesExhausted")
    ]


async def test_a_slow_patch_holds_up_neither_other_pods_nor_other_namespaces(world):
    await crowded(world, *(f"slow{number}" for number in range(MAX_IN_FLIGHT)))
    world.add(objects.merged(objects.claim("c", "15Gi"), {"metadata": {"namespace": "other"}}))
    await world.pipeline.filter(world.pod_in("other", "c"), NODES)
    begun, answering = [], asyncio.Event()

    async def hang(path, _patch):
        begun.append(path.split("/")[4])
        await answering.wait()

    world.client.merge_patch = hang
    world.node("a", 500)
    for _ in range(MAX_IN_FLIGHT_PER_TENANT + 1):
        while not world.waker.worker.step():
            pass
        world.clock.now += PATCH_GAP
    await eventually(lambda: begun == ["default"] * MAX_IN_FLIGHT_PER_TENANT + ["other"])
    answering.set()
    await world.waker.worker.drain()


async def test_a_preemptor_that_is_not_retried_is_woken_by_the_timer(world):
    world.nodes()
    world.bound("data", ["a"])
    pod = await refuse(world, "data", nodes=["b", "c"])
    assert await world.pipeline.preempt(pod, ["a"]) == ["a"]
    assert await world.woken() == []
    world.advance(1)
    assert await world.woken() == ["data"]


@pytest.mark.parametrize(("nominated", "woken"), [("a", ["p"]), (None, [])])
async def test_a_retry_while_its_victims_leave_does_not_end_that_timer(world, nominated, woken):
    world.node("a", 20)
    world.node("b", 1)
    world.claim("c", 10)
    pod = world.pod("p", "c")
    await world.pipeline.filter(pod, ["b"])
    assert await world.pipeline.preempt(pod, ["a"]) == ["a"]
    await world.pipeline.filter(pod, ["b"])
    world.node("b", 2)
    assert await world.woken() == []
    world.nominate("p", nominated)
    world.advance(5)
    assert await world.woken() == ["p"]
    await world.pipeline.filter(pod, ["b"])
    world.advance(60)
    assert await world.woken() == woken
