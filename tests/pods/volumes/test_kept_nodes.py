"""A node is kept for a pod whose volume was just made there."""

from extender.pods.cluster.assumed import Basis
from extender.sandbox import objects


async def test_it_stays_kept_after_filter_since_the_write_to_a_claim_can_fail(world):
    world.node("a")
    world.add(objects.node("a", "1"))
    world.bound("data", ["a"])
    database, plain = world.pod("db", "data", cpu="1"), world.pod("plain", cpu="1")
    world.context.assumed.assume(database, Basis.KEPT, world.context.index.only(["a"]))
    for _ in range(2):
        assert list((await world.pipeline.filter(database, ["a"])).passed) == ["a"]
        assert (await world.pipeline.filter(plain, ["a"])).parked_by == "kept"
    assert await world.woken() == []
    world.patch("Pod", "db", spec={"nodeName": "a"})
    assert await world.woken() == ["plain"]
