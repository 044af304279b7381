"""Whose word counts for an underlay path. tests/e2e has the proof's way through the API server."""

import asyncio

import pytest

from extender.pods.policies.finalizers import (
    DESCHEDULER_PREFIX,
    TURNBUCKLE_PREFIX,
    condition_for,
)
from extender.sandbox import objects
from extender.sandbox.objects import merged, offer, target


@pytest.fixture
def world(make_world, server):
    return make_world(underlay=server.address)


def holder(namespace, name, proof=None, finalizer=f"{TURNBUCKLE_PREFIX}path", **metadata):
    metadata = {"namespace": namespace, "uid": name, "finalizers": [finalizer], **metadata}
    conditions = [{"type": condition_for("path"), "reason": proof}] if proof else []
    changes = {"metadata": metadata, "status": {"conditions": conditions}}
    return merged(objects.pod(name, nodeName="a"), changes)


async def released_by(world, server, pod):
    world.add(merged(pod, {"metadata": {"deletionTimestamp": "now"}}))
    world.advance(1)
    await asyncio.gather(*world.pricers.underlay.tasks)
    assert "$deleteFromPrimitiveList/finalizers" in str(world.client.patched)
    return [request.id for request in server.requests("Release")]


@pytest.mark.parametrize(
    ("leaving", "staying", "namespace", "released"),
    [
        ("Allocated", "Allocated", "other", False),
        ("Allocated", None, "other", True),
        ("Allocated", None, "default", False),
        ("Allocated", "NotAllocated", "default", True),
        ("Allocated", "AllocatedInNamespace", "other", True),
        (None, "Allocated", "other", False),
        (None, None, "other", False),
        (None, "NotAllocated", "other", True),
        ("NotAllocated", "NotAllocated", "other", False),
    ],
)
async def test_a_proof_beats_a_finalizer_from_before_we_led(
    world, server, leaving, staying, namespace, released
):
    pod = holder("default", "leaving", leaving)
    world.add(pod, holder(namespace, "staying", staying))
    world.restart()
    assert await released_by(world, server, pod) == ["path"] * released


async def test_a_path_of_a_tenant_s_own_controller_is_never_released_at_the_shared_one(
    world, server
):
    pod = holder("default", "p", "AllocatedInNamespace")
    world.add(merged(pod, {"metadata": {"deletionTimestamp": "now"}}))
    for _ in range(2):
        world.advance(30)
        await asyncio.gather(*world.pricers.underlay.tasks)
    assert (server.calls, world.notices[-1].reason) == ([], "UnderlayPathAbandoned")


@pytest.mark.parametrize("has_offer", [False, True])
async def test_the_descheduler_s_finalizer_counts_on_a_pod_under_an_offer(world, server, has_offer):
    world.add(*[offer("o", [], target())] * has_offer)
    pod = holder("default", "p", finalizer=f"{DESCHEDULER_PREFIX}path")
    world.add(pod)
    assert await released_by(world, server, pod) == ["path"] * has_offer


async def test_another_id_in_the_annotation_behind_a_finalizer_releases_nothing(world, server):
    finalizer = condition_for("path")
    pod = holder("default", "p", "Allocated", finalizer, annotations={finalizer: "theirs"})
    world.add(pod)
    world.restart()
    assert await released_by(world, server, pod) == []


async def test_a_turnbuckle_scheduler_that_runs_beside_us_keeps_its_paths_for_our_takeover(
    make_world, server
):
    world = make_world(underlay=server.address, scheduler_names="placement-canary")
    theirs = {"spec": {"schedulerName": "constraint-policy-scheduler"}}
    world.add(merged(holder("default", "theirs"), theirs), holder("default", "forged"))
    world.advance(1)
    await asyncio.gather(*world.pricers.underlay.tasks)
    assert [path.split("/")[-2:] for path, _ in world.client.patched] == [["forged", "status"]]
