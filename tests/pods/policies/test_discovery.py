"""When the underlay is asked, and which of its paths count. tests/e2e has their life cycle."""

import asyncio

import grpc
import pytest

from extender.pods.framework.plugin import BindError
from extender.pods.policies.calls import ANSWER_LIFE
from extender.pods.policies.underlay.finalizers import condition_for
from extender.pods.policies.underlay.releases import TERMINATING_LIMIT
from extender.sandbox.objects import offer, policy, target
from tests.support.world import NODES


@pytest.fixture
def world(make_world, server):
    world = make_world(providers={"latency": server.address}, underlay=server.address)
    world.context.unix_time = world.clock
    world.add(policy("fast", ("latency", "1", "2")), offer("o", ["fast"], target(app="web")))
    return world


@pytest.fixture
def web(world):
    return world.pod("web", labels={"app": "web"})


async def test_a_sole_rule_that_refuses_every_node_reaches_discover(world, server, web):
    server.offer_path("dear", "a", cost=9)
    server.offer_path("cheap", "a", cost=1, expires=world.clock() + 60)
    server.offer_path("middling", "b", cost=5)
    server.offer_path("expired", "c", expires=world.clock() - 1)
    server.offer_path("negative", "c", cost=-1)
    server.offer_path("not-offered", "d")
    result = await world.pipeline.filter(web, NODES)
    assert result.passed == ["a", "b"]
    assert result.refused["c"].endswith("latency (limit 2), and the underlay has no path there")
    assert list(await world.pipeline.prioritize(web, ["a", "b"])) == [10, 0]
    (request,) = server.requests("Discover")
    assert (len(request.rules), request.peerNodes, request.eligibleNodes) == (1, NODES, NODES)
    assert server.requests("Allocate") == []


@pytest.mark.parametrize("why", ["a node meets the offer", "the provider fails", "it is no offer"])
async def test_it_is_not_asked_if(world, server, web, why):
    if why == "a node meets the offer":
        server.costs["latency"] = {"b": 1}
    elif why == "the provider fails":
        server.failing["EndpointCost"] = grpc.StatusCode.INTERNAL
    else:
        web = world.pod("annotated", annotations={"policies": "fast"})
    await world.pipeline.filter(web, NODES)
    assert [method for method, _ in server.calls] == ["EndpointCost"]


async def test_a_path_does_not_lift_topology_distance(world, server, web):
    world.pod("db", labels={"app": "db"}, nodeName="c")
    world.add(
        policy("fast", ("latency", "1", "2"), ("topology-distance", "node", "zone")),
        offer("o", ["fast"], target(app="web"), target(app="db")),
    )
    for node in NODES:
        server.offer_path(f"to-{node}", node)
    assert (await world.pipeline.filter(web, NODES)).passed == ["c"]


async def test_a_failing_controller_is_named_and_tried_again(world, server, web):
    server.failing["Discover"] = grpc.StatusCode.INTERNAL
    reason = (await world.pipeline.filter(web, NODES)).refused["a"]
    assert reason.endswith("and the underlay controller failed: INTERNAL: out of order")
    server.failing.clear()
    server.offer_path("path", "a")
    world.advance(ANSWER_LIFE)
    assert await world.woken_once_asked() == ["web"]


async def test_bind_refuses_a_path_that_has_expired_or_was_never_found(world, server, web):
    server.offer_path("brief", "a", expires=world.clock() + 1)
    with pytest.raises(BindError, match="filtered again"):
        await world.service.binder.bind(web.key, web.uid, "a")
    await world.pipeline.filter(web, NODES)
    world.advance(1)
    for node in ("a", "b"):
        with pytest.raises(BindError, match="no unexpired path"):
            await world.service.binder.bind(web.key, web.uid, node)
    assert (server.requests("Allocate"), world.client.created) == ([], [])


async def test_a_pod_does_not_stay_terminating_when_there_is_no_controller(make_world):
    world = make_world()
    world.pod("old", nodeName="a")
    finalizers = ["constraint.ciena.com/remove-underlay_path"]
    allocated = {"conditions": [{"type": condition_for("path"), "reason": "Allocated"}]}
    metadata = {"finalizers": finalizers, "deletionTimestamp": "now"}
    world.patch("Pod", "old", metadata=metadata, status=allocated)
    world.restart()
    for seconds in (0, TERMINATING_LIMIT):
        assert world.client.patched == []
        world.advance(seconds)
        await asyncio.gather(*world.service.policies.releases.tasks)
    saved, _, erased = (body for _, body in world.client.patched)
    assert '"path":"path"' in str(saved["data"])
    assert erased["metadata"]["$deleteFromPrimitiveList/finalizers"] == finalizers
    assert world.notices[-1].reason == "UnderlayReleasePostponed"
