"""Pending claims that kube-scheduler will match to a volume that exists."""

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB, merged
from tests.support.wishes import HOSTNAME, REQUIRED, requiring
from tests.support.world import NODES

GOLD = {"matchLabels": {"tier": "gold"}}


def keep(world, name, node, gib, **changes):
    world.add(objects.local_volume(name, gib * GIB, [node]))
    world.add(merged(objects.available_volume(name, gib * GIB), changes))


@pytest.fixture
def world(world):
    world.nodes(100)
    world.node("a", 20, kept=20)
    world.claim("data", 10)
    return world


@pytest.mark.parametrize(
    ("changes", "matches"),
    [
        ({}, True),
        ({"spec": {"claimRef": {"namespace": "default", "name": "data"}}}, True),
        ({"spec": {"claimRef": {"namespace": "default", "name": "data", "uid": "old"}}}, False),
        ({"spec": {"claimRef": {"namespace": "default", "name": "other"}}}, False),
        ({"spec": {"capacity": {"storage": "9Gi"}}}, False),
        ({"spec": {"storageClassName": "ssd"}}, False),
        ({"spec": {"volumeMode": "Block"}}, False),
        ({"spec": {"accessModes": ["ReadOnlyMany"]}}, False),
        ({"status": {"phase": "Released"}}, False),
        ({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}, False),
    ],
)
def test_a_matching_volume_pins_the_pod_and_needs_no_room(world, changes, matches):
    keep(world, "kept", "a", 20, **changes)
    assert world.passing("data", hold=True) == (["a"] if matches else ["b", "c"])
    assert bool(world.context.ledger.tentative) is not matches


def test_the_smallest_is_taken_unless_one_names_the_claim(world):
    keep(world, "kept", "a", 20)
    keep(world, "snug", "b", 10)
    assert world.passing("data") == ["b"]
    keep(world, "named", "c", 50, spec={"claimRef": {"namespace": "default", "name": "data"}})
    assert world.passing("data") == ["c"]


def test_one_whose_affinity_is_out_of_reach_is_passed_over(world):
    world.add(objects.node("a"))
    required = requiring(HOSTNAME, "In", "a")["nodeAffinity"][REQUIRED]
    keep(world, "kept", "a", 20, spec={"nodeAffinity": {"required": required}})
    assert (world.passing("data"), world.passing("data", nodes=["b"])) == (["a"], ["b"])


def test_a_pod_s_second_claim_does_not_get_the_same_volume(world):
    keep(world, "kept", "a", 20)
    world.claim("more", 10)
    assert "not enough free space in the HDD pool for 10Gi" in world.reason(
        "data", "more", nodes=["a"]
    )


@pytest.mark.parametrize(("taken", "nodes"), [(True, ["b", "c"]), (False, ["a"])])
async def test_a_rival_waits_to_see_who_gets_it(world, taken, nodes):
    keep(world, "kept", "a", 20)
    world.claim("rival", 10)
    await world.pipeline.filter(world.pod("p", "data"), NODES)
    parked = (await world.pipeline.filter(world.pod("rival", "rival"), NODES)).parked
    assert parked.endswith("on its way to another claim")
    if taken:
        world.patch("PersistentVolume", "kept", status={"phase": "Bound"})
    else:
        world.advance(120)
    assert (await world.woken(), world.passing("rival")) == (["rival"], nodes)


async def test_a_claim_with_a_selector_is_never_provisioned(world):
    keep(world, "kept", "a", 20)
    world.claim("data", 10, selector=GOLD)
    refused = (await world.pipeline.filter(world.pod("p", "data"), NODES)).refused
    assert refused["b"].endswith("a claim with a selector is not provisioned")
    world.patch("PersistentVolume", "kept", metadata={"labels": GOLD["matchLabels"]})
    assert (await world.woken(), world.passing("data")) == (["p"], ["a"])
