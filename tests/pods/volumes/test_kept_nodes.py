"""A node is kept for a pod that one volume ties to it, while another claim has no node."""

import pytest

from extender.pods.cluster.assumed import Basis
from extender.sandbox import objects

ZONE = "topology.kubernetes.io/zone"


@pytest.fixture
def site(world):
    for name, zone in zip("abc", "xxy", strict=True):
        world.node(name)
        world.add(objects.node(name, "1", {ZONE: zone}))
    world.claim("log", 1)
    return world


async def passed(world, pod, nodes="a"):
    return "".join((await world.pipeline.filter(pod, list(nodes))).passed)


@pytest.mark.parametrize("was_kept", [True, False])
async def test_it_stays_kept_after_filter_since_the_write_to_a_claim_can_fail(site, was_kept):
    site.bound("data", ["a"])
    database, plain = site.pod("db", "data", "log", cpu="1"), site.pod("plain", cpu="1")
    if was_kept:
        site.context.assumed.assume(database, Basis.KEPT, site.context.index.only(["a"]))
    for _ in range(2):
        assert await passed(site, database) == "a"
        assert (await site.pipeline.filter(plain, ["a"])).parked_by == "kept"
    assert await site.woken() == []
    site.patch("Pod", "db", spec={"nodeName": "a"})
    assert await site.woken() == ["plain"]


async def test_it_is_kept_between_the_writes_to_two_new_claims(site):
    site.claim("data", 1)
    assert await passed(site, site.pod("db", "data", "log", cpu="1"), "abc") == "abc"
    assert list(site.judge(cpu="1").passed) == ["a", "b", "c"]
    site.select("data", "b")
    assert list(site.judge(cpu="1").passed) == ["a", "c"]
    assert list(site.judge(cpu="1", priority=1).passed) == ["a", "b", "c"]
    site.select("log", "b")
    assert list(site.judge(cpu="1").passed) == ["a", "b", "c"], "kube-scheduler counts it"


async def test_its_anti_affinity_keeps_its_zone(site):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": ZONE}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    site.bound("data", ["a"])
    assert await passed(site, site.pod("db", "data", "log", affinity=apart)) == "a"
    assert list(site.judge(labels={"app": "db"}).passed) == ["c"]
    assert list(site.judge(labels={"app": "web"}).passed) == ["a", "b", "c"]


async def test_a_pod_that_never_follows_up_keeps_it_only_for_the_hold_timeout(site):
    site.bound("data", ["a"])
    await passed(site, site.pod("db", "data", "log", cpu="1"))
    assert await passed(site, site.pod("plain", cpu="1")) == ""
    site.advance(site.context.options.hold_timeout)
    assert await site.woken() == ["plain"]
