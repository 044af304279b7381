"""A pod that was parked before we began to lead still gets its final reason."""

import pytest


@pytest.mark.parametrize("gap", ["restart", "stale caches"])
async def test_a_pod_that_was_parked_for_room_that_is_now_gone_is_woken_once(world, gap):
    world.node("a", 20)
    for name in ("first", "second"):
        world.claim(name, 15)
    world.judge(pod=world.pod("rival", "first"), nodes=["a"], hold=True)
    pod = world.pod("p", "second")

    async def attempt():
        message = (await world.pipeline.filter(pod, ["a"])).refused["a"]
        condition = {"type": "PodScheduled", "reason": "Unschedulable", "message": message}
        world.patch("Pod", "p", status={"conditions": [condition]})
        return message

    assert "the room is held" in await attempt()
    world.context.acting = False
    world.select("first", "a")
    if gap == "restart":
        world.restart()
    world.advance(1)
    assert await world.woken() == ["p"]
    assert "not enough free space" in await attempt()
    world.restart()
    assert await world.woken() == []
