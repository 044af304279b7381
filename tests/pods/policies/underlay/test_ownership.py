"""Which underlay paths are released, and when. tests/e2e has their way through the API server."""

import asyncio
from http import HTTPStatus

import grpc
import pytest

from extender.advice.doctor.workloads import underlay_paths
from extender.kube.client import ApiError
from extender.kube.resources import CONFIG_MAPS
from extender.pods.framework.plugin import BindError
from extender.pods.policies.directory import UNDERLAY_LABEL
from extender.pods.policies.underlay.finalizers import (
    DESCHEDULER_PREFIX,
    TURNBUCKLE_PREFIX,
    condition_for,
)
from extender.pods.policies.underlay.mitigation import mitigate
from extender.pods.policies.underlay.pending_releases import CONFIG_MAP
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, policy, target
from tests.support.advice import inspection_of

DELETED = {"metadata": {"deletionTimestamp": "now"}}
SAVED = CONFIG_MAPS.path(CONFIG_MAP)


@pytest.fixture
def make_world(make_world, server):
    """Its stand-in client also keeps the ConfigMap, and fails writes by the end of their path."""

    def make(**settings):
        world = make_world(underlay=server.address, **settings)
        client, record = world.client, world.client.merge_patch
        client.config_map, client.refusing = {}, {}
        get = client.get

        async def patch(path, body):
            for suffix, status in client.refusing.items():
                if path.endswith(suffix):
                    raise ApiError(status, "refused")
            if path == SAVED:
                client.config_map = merged(client.config_map, body["data"])
            return await record(path, body)

        async def read(path, *rest, **options):
            return {"data": client.config_map} if path == SAVED else await get(path)

        client.merge_patch = client.strategic_patch = patch
        client.get = read
        return world

    return make


def holder(namespace, name, proof=None, finalizer=f"{TURNBUCKLE_PREFIX}path", **metadata):
    """Its condition has no message, as version 0.1.0 wrote it."""
    metadata = {"namespace": namespace, "uid": name, "finalizers": [finalizer], **metadata}
    conditions = [{"type": condition_for("path"), "reason": proof}] if proof else []
    changes = {"metadata": metadata, "status": {"conditions": conditions}}
    return merged(objects.pod(name, nodeName="a"), changes)


async def run_for(world, *pauses):
    for seconds in pauses:
        world.advance(seconds)
        await asyncio.gather(*world.service.policies.releases.tasks)


def finalizer_was_removed(world):
    return "$deleteFromPrimitiveList/finalizers" in str(world.client.patched)


def releases(server):
    return [request.id for request in server.requests("Release")]


async def released_by(world, server, pod):
    world.add(merged(pod, DELETED))
    await run_for(world, 1)
    assert finalizer_was_removed(world)
    return releases(server)


@pytest.mark.parametrize(
    ("leaving", "staying", "namespace", "by_default", "if_trusting"),
    [
        ("Allocated", "Allocated", "other", False, False),
        ("Allocated", None, "other", True, True),
        ("Allocated", None, "default", True, False),
        ("Allocated", "NotAllocated", "default", True, True),
        ("Allocated", "AllocatedInNamespace", "other", True, True),
        (None, "Allocated", "other", False, False),
        (None, None, "other", False, False),
        (None, "NotAllocated", "other", False, True),
        ("NotAllocated", "NotAllocated", "other", False, False),
    ],
)
@pytest.mark.parametrize("trusting", [False, True])
async def test_a_finalizer_from_before_we_led_counts_only_if_they_are_trusted(
    make_world, server, leaving, staying, namespace, by_default, if_trusting, trusting
):
    world, pod = make_world(trust_underlay_finalizers=trusting), holder("default", "p", leaving)
    world.add(pod, holder(namespace, "staying", staying))
    world.restart()
    expected = if_trusting if trusting else by_default
    assert await released_by(world, server, pod) == ["path"] * expected


@pytest.mark.parametrize("trusting", [False, True])
async def test_so_does_the_descheduler_s_and_doctor_says_so(make_world, server, trusting):
    world = make_world(trust_underlay_finalizers=trusting)
    pod = holder("default", "p", finalizer=f"{DESCHEDULER_PREFIX}path")
    world.add(offer("o", [], target()), pod)
    inspection = inspection_of(world)
    await inspection.fill()
    assert len([each async for each in underlay_paths(inspection)]) == (not trusting)
    assert await released_by(world, server, pod) == ["path"] * trusting


async def test_a_second_finalizer_for_the_same_path_releases_it_once(world, server):
    pod = holder("default", "p", "Allocated")
    pod["metadata"]["finalizers"].append(f"{DESCHEDULER_PREFIX}path")
    assert await released_by(world, server, pod) == ["path"]


@pytest.mark.parametrize("message", ["", "path"])
async def test_another_id_in_the_annotation_is_not_released(world, server, message):
    finalizer = condition_for("path")
    pod = holder("default", "p", "Allocated", finalizer, annotations={finalizer: "theirs"})
    pod["status"]["conditions"][0]["message"] = message
    world.add(pod)
    world.restart()
    assert await released_by(world, server, pod) == ["path"] * bool(message)


async def test_another_scheduler_s_pod_keeps_its_path_while_it_is_being_bound(world, server):
    theirs = {"spec": {"schedulerName": "placement-canary", "nodeName": None}}
    world.add(merged(holder("default", "p", "Allocated"), theirs))
    await run_for(world, 1)
    assert (world.client.patched, server.calls) == ([], [])


@pytest.mark.parametrize("restart", [False, True])
async def test_a_path_is_released_though_its_finalizer_was_removed(world, server, restart):
    pod = holder("default", "p", "Allocated")
    pod["status"]["conditions"][0]["message"] = "path" * restart
    world.add(pod)
    world.patch("Pod", "p", metadata={"finalizers": None})
    if restart:
        world.restart()
    await run_for(world, 1)
    assert releases(server) == []
    world.delete("Pod", "p")
    await run_for(world, 1, 60)
    assert releases(server) == ["path"]


async def test_a_pod_that_becomes_unreadable_keeps_its_path(world, server):
    world.add(holder("default", "p", "Allocated"))
    world.patch("Pod", "p", spec={"priority": "high"})
    await run_for(world, 1)
    assert releases(server) == []


@pytest.mark.parametrize("failing", ["the finalizer", "the condition", "Allocate"])
async def test_a_path_that_bind_did_not_get_is_never_released(make_world, server, failing):
    world = make_world(providers={"latency": server.address})
    world.add(policy("fast", ("latency", "1", "2")), offer("o", ["fast"], target()))
    server.offer_path("path", "a")
    pod = world.pod("p")
    assert list((await world.pipeline.filter(pod, ["a"])).passed) == ["a"]
    if failing == "Allocate":
        server.failing["Allocate"] = grpc.StatusCode.ALREADY_EXISTS
    else:
        suffix = "/pods/p" if failing == "the finalizer" else "/status"
        world.client.refusing[suffix] = HTTPStatus.INTERNAL_SERVER_ERROR
    with pytest.raises(BindError):
        await world.service.binder.bind(pod.key, pod.uid, "a")
    world.client.refusing.clear()
    # A write that seemed to fail may have landed.
    landed = None if failing == "the finalizer" else "Allocated"
    assert await released_by(world, server, holder("default", "p", landed, uid=pod.uid)) == []


async def postponed(world, server):
    """Pod p is deleted while the controller is down, and goes."""
    server.failing["Release"] = grpc.StatusCode.UNAVAILABLE
    world.add(merged(holder("default", "p", "Allocated"), DELETED))
    await run_for(world, 1, 20)
    assert not finalizer_was_removed(world)
    await run_for(world, 10)
    assert finalizer_was_removed(world)
    world.delete("Pod", "p")
    await run_for(world, 1, 30)
    assert world.metric("extender_underlay_releases_pending") == 1
    server.failing.clear()
    server.calls.clear()


@pytest.mark.parametrize("restart", [False, True])
async def test_the_pod_goes_and_its_path_is_released_when_the_controller_is_back(
    world, server, restart
):
    await postponed(world, server)
    if restart:
        world.restart()
    await run_for(world, 30, 30, 30)
    assert (releases(server), world.client.config_map) == (["path"], {})
    assert world.metric("extender_underlay_releases_pending") == 0


async def test_a_postponed_release_spares_a_path_that_another_pod_has_been_given(world, server):
    await postponed(world, server)
    world.add(holder("other", "next", "Allocated"))
    await run_for(world, 30)
    assert (releases(server), world.client.config_map) == ([], {})


async def test_a_release_that_another_leader_has_made_is_not_repeated(world, server):
    await postponed(world, server)
    world.client.config_map = {}
    world.service.policies.start()
    await run_for(world, 30, 30)
    assert releases(server) == []


async def test_without_the_permission_to_save_it_the_release_is_kept_in_memory(world, server):
    world.client.refusing[SAVED] = HTTPStatus.FORBIDDEN
    await postponed(world, server)
    assert any("unless the extender restarts first" in each.message for each in world.notices)
    await run_for(world, 30)
    assert releases(server) == ["path"]


async def test_the_pod_stays_while_saving_the_release_may_yet_succeed(world, server):
    world.client.refusing[SAVED] = HTTPStatus.SERVICE_UNAVAILABLE
    server.failing["Release"] = grpc.StatusCode.UNAVAILABLE
    world.add(merged(holder("default", "p", "Allocated"), DELETED))
    await run_for(world, 1, 30, 30)
    assert not finalizer_was_removed(world)
    world.client.refusing.clear()
    await run_for(world, 30)
    assert (finalizer_was_removed(world), len(world.client.config_map)) == (True, 1)


async def test_a_path_of_a_tenant_s_controller_waits_for_that_controller(world, server):
    world.add(merged(holder("default", "p", "AllocatedInNamespace"), DELETED))
    await run_for(world, 30, 30)
    assert (server.calls, finalizer_was_removed(world)) == ([], True)
    world.delete("Pod", "p")

    labels = {UNDERLAY_LABEL: "enabled"}
    world.add(objects.new("Service", "underlay", metadata={"labels": labels}))
    channels, dialled = world.service.policies._channels, []
    dial = channels.to
    channels.to = lambda address: dialled.append(address) or dial(server.address)
    await run_for(world, 30)
    assert (dialled, releases(server)) == (["underlay.default.svc.cluster.local:9999"], ["path"])


async def test_one_tenant_cannot_fill_the_config_map(world):
    for number in range(500):
        world.add(holder("default", f"p{number}", "AllocatedInNamespace"))
        world.delete("Pod", f"p{number}")
    await run_for(world, 1)
    assert 100 < len(world.client.config_map) < 500
    assert any(each.reason == "UnderlayPathAbandoned" for each in world.notices)


async def test_the_finalizer_stays_while_the_release_may_not_be_recorded(world, server):
    world.client.refusing["/status"] = HTTPStatus.FORBIDDEN
    world.add(merged(holder("default", "p", "Allocated"), DELETED))
    await run_for(world, 1, 30)
    assert not finalizer_was_removed(world)
    world.client.refusing.clear()
    await run_for(world, 30)
    assert (finalizer_was_removed(world), releases(server)) == (True, ["path"])


@pytest.mark.parametrize(("proof", "released"), [("Allocated", ["path"]), ("NotAllocated", [])])
async def test_a_standby_that_takes_over_releases_the_path_of_a_pod_that_vanished(
    world, server, proof, released
):
    world.add(holder("default", "p", proof))
    world.context.acting = False
    world.patch("Pod", "p", metadata={"finalizers": None})
    world.delete("Pod", "p")
    await run_for(world, 1, 1)  # The service finds that it leads.
    assert releases(server) == released


@pytest.mark.parametrize(("proof", "sent"), [("Allocated", ["path"]), (None, [])])
async def test_a_mitigation_names_only_proven_paths_and_its_own_does_not_leak(
    world, server, proof, sent
):
    world.add(holder("default", "p", proof))
    world.client.refusing["/pods/p"] = HTTPStatus.NOT_FOUND
    with pytest.raises(ApiError):
        await mitigate(
            world.service.policies.releases, world.context.pods.get("default/p"), "b", None, 1
        )
    assert (list(server.requests("Mitigate")[0].id), releases(server)) == (sent, ["repair1"])
