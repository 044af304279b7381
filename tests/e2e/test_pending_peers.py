"""A pod keeps its limit to a peer that is on its way to a node, but not yet bound."""

import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from tests.support.crowds import claims
from tests.support.gates import both_ways
from tests.support.slow_webhook import slow_claim_writes
from tests.support.waiting import eventually

TEAMS = range(8)
ZONE_OF = {f"n{number}": f"zone{number % 4}" for number in range(8)}
SAME_ZONE = "[{name: topology-distance, request: zone, limit: zone}]"


@pytest.fixture(autouse=True)
async def zoned_nodes(cluster):
    for name, zone in ZONE_OF.items():
        await cluster.storage.add_node(name, objects.zoned_node(name, zone), HDD=100 * GIB)


async def create_dbs(cluster, storage_class):
    await cluster.create_all(claims("db", len(TEAMS), "10Gi", storage_class))
    await cluster.create_all(
        objects.pod(f"db{team}", f"db{team}", labels={"db": str(team)}) for team in TEAMS
    )


async def create_webs(cluster):
    """Returns once kube-scheduler has tried each."""
    await cluster.create_all(
        objects.pod(f"web{team}", annotations={"rules": SAME_ZONE, "peers": f"db={team}"})
        for team in TEAMS
    )
    await cluster.attempted([f"web{team}" for team in TEAMS])


async def teams_in_two_zones(cluster):
    nodes = await cluster.bound(2 * len(TEAMS))
    return [team for team in TEAMS if ZONE_OF[nodes[f"db{team}"]] != ZONE_OF[nodes[f"web{team}"]]]


@both_ways
async def test_a_peer_counts_while_it_is_parked_for_the_choice_of_its_replicas(cluster, tmp_path):
    choice = "scheduling.extender/replica-nodes"
    async with slow_claim_writes(cluster.api, tmp_path, choice, delay=0) as webhook:
        await cluster.start()
        webhook.counting.clear()
        await create_dbs(cluster, "mirrored")
        await eventually(lambda: len(webhook.delayed) == len(TEAMS), "the choices to be written")
        await create_webs(cluster)
        webhook.counting.set()
        assert await teams_in_two_zones(cluster) == []


@both_ways
async def test_a_peer_counts_while_it_is_provisioned_across_a_restart(cluster):
    cluster.storage.working.clear()
    await cluster.start()
    await create_dbs(cluster, "hdd")
    await cluster.selected(len(TEAMS))
    await cluster.restart_extender()
    await create_webs(cluster)
    cluster.storage.working.set()
    assert await teams_in_two_zones(cluster) == []
