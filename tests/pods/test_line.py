"""With a shortlist of one, the pods in kube-scheduler's queue get nominations."""

import asyncio

import pytest

from extender.pods.sampling.ahead import DEAR_SAMPLE
from extender.pods.sampling.line import HEAD_START, REACH
from extender.sandbox import objects
from tests.support.world import PREFER_A, World

NODES = [f"n{number}" for number in range(DEAR_SAMPLE + 1)]
PODS = [f"p{number}" for number in range(2 * REACH)]
ROOMIEST = NODES[::-1]
APART = {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}


async def queued(shortlist=1, sample=DEAR_SAMPLE, pods=PODS, with_claims=True, **spec):
    """kube-scheduler has offered one sample, and these pods wait."""
    world = World(shortlist=shortlist)
    for number, name in enumerate(NODES):
        world.add(objects.node(name))
        world.node(name, 2 ** min(max(number - 180, 1), 19) + number)
    await world.pipeline.filter(world.pod("earlier"), NODES[:sample])
    for name in pods:
        world.claim(name, 1)
        world.pod(name, *[name] * with_claims, **spec)
    return world


async def nominations(world):
    await world.pipeline.ahead.work_off()
    await asyncio.gather(*world.pipeline.ahead._writes)
    return {pod.key[8:]: pod.nominated_node for pod in world.context.pods if pod.nominated_node}


async def cycle(world, name, nodes=None):
    pod = world.context.pods.get(f"default/{name}")
    offered = nodes or ([pod.nominated_node] if pod.nominated_node else NODES[:100])
    return list((await world.pipeline.filter(pod, offered)).passed)


async def test_those_within_reach_each_get_a_node_of_their_own_and_the_best_go_first():
    nominated = await nominations(await queued())
    assert list(nominated) == PODS[HEAD_START:REACH]
    assert len(set(nominated.values())) == len(nominated)
    assert list(nominated.values())[:5] == ROOMIEST[:5]


@pytest.mark.parametrize(
    "case",
    [
        {"shortlist": 0},
        {"shortlist": 2},
        {"sample": DEAR_SAMPLE - 1},
        {"pods": PODS[:HEAD_START]},
        {"with_claims": False},
        {"affinity": PREFER_A},
        {"affinity": {"podAntiAffinity": APART}},
        {"annotations": {"rules": "[{name: topology-distance, request: zone}]", "peers": "a=b"}},
    ],
    ids=str,
)
async def test_nothing_is_written_if_the_choice_is_not_ours_or_nothing_is_saved(case):
    world = await queued(**case)
    assert (await nominations(world), world.client.patched) == ({}, [])


@pytest.mark.parametrize("way", ["filtered", "deleted", "unschedulable"])
async def test_the_line_moves_up_however_a_pod_leaves_it(way):
    world = await queued()
    await nominations(world)
    for name in PODS[:3]:
        if way == "filtered":
            await cycle(world, name)
        elif way == "deleted":
            world.delete("Pod", name)
        else:
            failed = {"type": "PodScheduled", "reason": "Unschedulable"}
            world.patch("Pod", name, status={"conditions": [failed]})
    assert list(await nominations(world)) == PODS[HEAD_START : REACH + 3]


async def test_a_node_that_the_pod_s_selector_rules_out_is_not_nominated():
    world = await queued(nodeSelector={"kubernetes.io/hostname": "n3"})
    assert await nominations(world) == {PODS[HEAD_START]: "n3"}


@pytest.mark.parametrize(("offer", "again"), [(ROOMIEST[:1], True), (NODES[:100], False)])
async def test_a_node_is_nominated_again_unless_kube_scheduler_rejected_it(offer, again):
    world = await queued()
    assert (await nominations(world))[PODS[HEAD_START]] == ROOMIEST[0]
    assert len(await cycle(world, PODS[HEAD_START], offer)) == 1
    assert ((await nominations(world))[PODS[REACH]] == ROOMIEST[0]) == again


async def with_writes_held(monkeypatch):
    """The first nominations are on their way, and land once the event is set."""
    world, landing = await queued(pods=PODS[: HEAD_START + 2]), asyncio.Event()
    patch = world.client.json_patch

    async def held(*arguments):
        await landing.wait()
        return await patch(*arguments)

    monkeypatch.setattr(world.client, "json_patch", held)
    await world.pipeline.ahead.work_off()
    return world, landing


async def test_a_write_that_hangs_stops_no_pod(monkeypatch):
    world, landing = await with_writes_held(monkeypatch)
    async with asyncio.timeout(30):
        for name in PODS[: HEAD_START + 2]:
            assert len(await cycle(world, name)) == 1
    landing.set()
    await nominations(world)


async def test_a_nomination_that_came_too_late_keeps_nothing_once_the_claim_has_its_node():
    world, name = await queued(), PODS[HEAD_START]
    without = world.context.pods.get(f"default/{name}")
    await nominations(world)
    await world.pipeline.filter(without, NODES[:100])
    assert not world.pipeline.nominations.is_awaited(ROOMIEST[0])

    world.claim("whole", 2**19 + DEAR_SAMPLE)
    assert world.judge("whole", nodes=ROOMIEST[:1]).passed == []
    world.select(name, NODES[99])
    assert world.judge("whole", nodes=ROOMIEST[:1]).passed == ROOMIEST[:1]
