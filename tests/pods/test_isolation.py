"""A failure on one object, wherever it happens, stays with that object and is reported."""

import asyncio

import pytest

from extender.engine.plugins import PluginResult
from extender.kube.events import EventPoster, Notice
from extender.kube.resources import NODES as NODE_KIND
from extender.kube.resources import PODS
from extender.pods.framework.plugin import BindError, PodPlugin
from extender.pods.scheduling import service
from extender.sandbox import objects
from tests.support.waiting import eventually
from tests.support.world import NODES


def reported(world, kind="Pod"):
    """The Events, which must each have been counted."""
    notices = [(each.key, each.reason) for each in world.notices]
    assert world.metric("extender_object_failures_total", kind=kind) == len(notices)
    return notices


def break_on(world, step):
    """Adds a plugin whose one method fails for the pod named bad."""

    def fail(*_):
        raise KeyError("boom")

    class Broken(PodPlugin):
        def assess(self, pod, _offered):
            assessment = PluginResult()
            if pod.key == "default/bad":
                fail() if step == "assess" else setattr(assessment, step, fail)
            return assessment

        def filtered(self, pod, _passed, parked):
            if (step, pod.key) == ("filtered", "default/bad"):
                fail()

        def assess_binding(self, pod, _node):
            return self.assess(pod, None)

    world.service.plugins.append(Broken())


@pytest.mark.parametrize("step", ["assess", "hold", "conclude", "filtered"])
async def test_a_failure_in_filter_refuses_that_pod_alone(world, step, capsys):
    break_on(world, step)
    for _ in range(3):
        result = await world.pipeline.filter(world.pod("bad"), NODES)
        assert (list(result.passed), result.refused.keys()) == ([], set(NODES))
    assert result.refused["a"].endswith("the extender failed on this pod: KeyError: 'boom'")
    assert (await world.pipeline.filter(world.pod("good"), NODES)).passed == NODES
    assert reported(world) == [("default/bad", "InternalError")]
    assert capsys.readouterr().out.count("The extender failed on this Pod") == 1
    world.service.plugins.pop()
    world.advance(1)
    assert await world.woken() == ["bad"]


@pytest.mark.parametrize("step", ["assess", "hold"])
async def test_a_failure_in_preempt_evicts_nobody(world, step):
    break_on(world, step)
    assert await world.pipeline.preempt(world.pod("bad"), NODES) == []
    assert ("default/bad", "InternalError") in [(each.key, each.reason) for each in world.notices]


async def test_a_failure_in_prioritize_prefers_no_node(world):
    break_on(world, "scores")
    assert list(await world.pipeline.prioritize(world.pod("bad"), NODES)) == [0, 0, 0]
    assert reported(world) == [("default/bad", "InternalError")]


async def test_a_failure_in_bind_binds_nothing(world):
    break_on(world, "assess")
    pod = world.pod("bad")
    with pytest.raises(BindError, match="KeyError"):
        await world.service.binder.bind(pod.key, pod.uid, "a")
    assert (world.client.created, reported(world)) == ([], [("default/bad", "InternalError")])


@pytest.mark.parametrize("step", ["assess", "conclude", "patch"])
async def test_the_waker_goes_on_to_the_next_pod(world, step):
    world.nodes(1)
    for name in ("bad", "good"):
        world.claim(name, 15)
        await world.pipeline.filter(world.pod(name, name), ["a"] if name == "good" else ["b"])
    if step == "patch":
        world.client.failures = [RuntimeError("boom")]
    else:
        break_on(world, step)
    world.node("a")
    world.node("b", 20 if step == "patch" else 1)
    assert await world.woken() == ["good"]
    assert reported(world) == [("default/bad", "InternalError")]


async def test_the_annotator_goes_on_to_the_next_claim(world):
    for name in ("bad", "good"):
        world.bound(name, ["a"])
        world.pod(name, name, nodeName="a", tolerations=[{"operator": "Exists"}])
    world.client.failures = [RuntimeError("boom")]
    assert list(await world.written()) == ["good"]
    assert reported(world, "PersistentVolumeClaim") == [("default/bad", "InternalError")]


@pytest.mark.parametrize(
    "rules",
    [
        "%YAML 1.3\n---\n[]",
        '["\\UFFFFFFFF"]',
        '["\\U00110000"]',
        "[{[]: a}]",
        '[{name: "\\ud800"}]',
    ],
)
async def test_rules_that_break_the_yaml_library_refuse_their_pod_across_a_restart(world, rules):
    pod = world.pod("bad", annotations={"rules": rules})
    reason = (await world.pipeline.filter(pod, NODES)).refused["a"]
    assert "annotation scheduling.extender/rules is malformed" in reason
    assert reported(world) == [("default/bad", "Unreadable")]
    condition = {"type": "PodScheduled", "reason": "Unschedulable"}
    world.patch("Pod", "bad", status={"conditions": [condition]})
    world.restart()
    assert (await world.woken(), world.metric("extender_waiting_pods")) == ([], 1)


def test_an_object_that_was_unreadable_at_start_up_is_reported_once_we_lead(world):
    world.add(objects.claim("odd", "1e1000"))
    world.restart()
    assert reported(world, "PersistentVolumeClaim") == [("default/odd", "Unreadable")]
    assert world.notices[0].uid == "uid-odd"


def test_a_reader_s_or_listener_s_failure_is_reported_on_its_object(world):
    world.context.pods.subscribe(lambda key, *_: 1 / (key != "default/deaf"))
    world.pod("deaf")
    read, world.context.pods._read = world.context.pods._read, lambda _: [][0]
    world.add(objects.pod("dumb"))
    world.context.pods._read = read
    world.pod("good")
    assert reported(world) == [("default/deaf", "InternalError"), ("default/dumb", "InternalError")]
    assert [pod.key for pod in world.context.pods] == ["default/deaf", "default/good"]


async def test_a_timer_or_a_task_that_fails_stops_nothing(world, monkeypatch):
    monkeypatch.setattr(service, "RESTART_PAUSE", 0)
    runs = []

    class Broken(PodPlugin):
        def assess(self, _pod, _offered):
            return None

        async def run(self):
            runs.append(None)
            assert len(runs) > 2

    async def nothing():
        pass

    world.service.plugins.insert(0, Broken())
    world.context.cache.run = world.context.cache.filled = world.service.access.run = nothing
    world.service.access.passed.set()
    world.nodes()
    world.claim("data", 1)
    world.judge("data", hold=True)
    world.context.deadlines.after("broken", 1, lambda: 1 / 0)
    world.clock.now += 1000
    running = asyncio.create_task(world.service.run(lambda: None))
    await eventually(lambda: len(runs) == 3 and not world.metric("extender_holds"))
    assert running.cancel()
    assert world.metric("extender_object_failures_total", kind="none") >= 2


async def test_one_namespace_s_events_do_not_stand_before_another_s(world):
    poster = EventPoster(world.client, world.clock)
    for key in [*(f"noisy/p{number}" for number in range(50)), "quiet/" + "long." * 50 + "p"]:
        poster.warn(Notice(PODS, key, key, "Reason", "text"))
    poster.warn(Notice(NODE_KIND, "a", "uid-a", "Reason", "text"))
    world.client.failures = [RuntimeError("boom")]
    posting = asyncio.create_task(poster.run())
    await eventually(lambda: len(world.client.created) >= 3)
    posting.cancel()
    namespaces = [path.split("/")[4] for path, _ in world.client.created[:3]]
    assert namespaces == ["quiet", "default", "noisy"]
    assert len(world.client.created[0][1]["metadata"]["generateName"]) < 64
