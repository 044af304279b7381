"""explain and capacity read part of the cluster, and answer as if they had read it all."""

import random

import pytest

from extender.advice.capacity import usages
from extender.advice.explain import explain_pod
from extender.advice.reading import read_for_capacity
from extender.advice.simulation import Simulation
from extender.sandbox import csi, objects
from extender.sandbox.objects import GIB
from tests.support.advice import inspection_of
from tests.support.world import NODES

HOST = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def populate(world, draw):
    """Returns the names of its pods."""
    world.add(objects.policy("near", ("topology-distance", "node", "node")))
    world.add(*objects.dataset("cache", 120 * GIB))
    for at in range(6):
        node, group = draw.choice(NODES), draw.choice(["", "g"])
        migrating, gib = draw.random() < 0.15, draw.choice([5, 30])
        pool_class = "HDD" if node == "a" else "SSD"
        world.bound(
            f"old{at}", [node], gib, pool_class=pool_class, group=group, migrating=migrating
        )
        world.add(objects.replica(f"lv-old{at}", node, synced=draw.random() < 0.8))
        source = {"dataSource": objects.clone_source(f"old{at}")} if at == 0 else {}
        world.claim(f"new{at}", draw.choice([30, 60]), "ssd", **source)
        if draw.random() < 0.3:
            world.select(f"new{at}", draw.choice(NODES))
    claims = ["cache", "absent", *(f"{age}{at}" for age in ("old", "new") for at in range(6))]
    for at in range(14):
        term = {"labelSelector": {"matchLabels": {"app": draw.choice("xyz")}}, "topologyKey": HOST}
        ported = {"name": "main", "ports": [{"containerPort": 80, "hostPort": 80}]}
        extras = [
            {"affinity": {"podAntiAffinity": {REQUIRED: [term]}}},
            {"affinity": {"podAffinity": {REQUIRED: [term]}}},
            {
                "topologySpreadConstraints": [
                    term | {"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
                ]
            },
            {"annotations": {"policies": "near", "peers": "app=x"}},
            {"containers": [ported]},
            *[{}] * 6,
        ]
        node = draw.choice([*NODES, None])
        own = draw.sample(claims, draw.choice([0, 0, 1, 1, 2]))
        spec = {"cpu": draw.choice(["500m", "1500m"]), "nodeName": node, **draw.choice(extras)}
        world.pod(f"p{at}", *own, labels={"app": draw.choice("xyz")}, **spec)
        if not node and draw.random() < 0.5:
            world.nominate(f"p{at}", draw.choice(NODES))
        elif node and draw.random() < 0.1:
            world.patch("Pod", f"p{at}", status={"phase": "Succeeded"})
    return [f"p{at}" for at in range(14)]


async def explained(world, name, only_for):
    simulation = Simulation(inspection_of(world))
    await simulation.fill(only_for)
    return await explain_pod(simulation, "default", name), simulation.context


@pytest.mark.parametrize("seed", range(8))
async def test_the_answers_are_those_of_a_full_read(world, seed):
    for name in populate(world, random.Random(seed)):
        narrow, _ = await explained(world, name, f"default/{name}")
        assert narrow == (await explained(world, name, ""))[0]
    narrow, full = inspection_of(world), inspection_of(world)
    await read_for_capacity(narrow)
    await full.fill()
    assert usages(narrow.service.volumes.storage) == usages(full.service.volumes.storage)


async def test_other_pods_and_their_volumes_are_not_kept(world):
    for name in ("mine", "theirs"):
        world.bound(name, ["a"])
        world.pod(name, name, nodeName="a", cpu="3")
    explanation, context = await explained(world, "mine", "default/mine")
    assert explanation.cause.reason == "its volume is on a, which is short of 2 CPU"
    kinds = ("Pod", "PersistentVolumeClaim", "PersistentVolume", "LocalVolume")
    assert [context.cache.stores[kind].count for kind in kinds] == [1, 1, 1, 1]


async def test_capacity_keeps_only_the_volumes_to_which_room_is_promised(world):
    for name in ("counted", "new"):
        world.bound(name, ["a"])
    world.node("a", 100, **{"lv-counted": 1})
    inspection = inspection_of(world)
    await read_for_capacity(inspection)
    storage = inspection.service.volumes.storage
    assert [name for name, _ in storage.persistent_volumes.items()] == ["pv-new"]


async def test_a_volume_without_node_affinity_is_counted_on_its_claim_s_node(world):
    world.add(csi.csi_class("dir", "rancher.io/local-path"))
    reference = {"namespace": "default", "name": "data", "uid": "uid-data"}
    volume = objects.persistent_volume("pv", 7 * GIB, "dir")
    world.add(objects.merged(volume, {"spec": {"claimRef": reference, "csi": None}}))
    world.add(objects.bound_claim("data", 7 * GIB, "pv", "dir"))
    world.select("data", "b")
    inspection = inspection_of(world)
    await read_for_capacity(inspection)
    used = {
        each.node: each.used for each in usages(inspection.service.volumes.storage) if each.used
    }
    assert used == {"b": 7 * GIB}


async def test_everything_is_read_while_a_volume_records_a_move(world):
    world.bound("theirs", ["a"])
    world.pod("theirs", "theirs", nodeName="a")
    world.pod("mine")
    recorded = {"annotations": {"scheduling.extender/moves": "[]"}}
    world.patch("PersistentVolume", "pv-theirs", metadata=recorded)
    inspection = inspection_of(world)
    await read_for_capacity(inspection)
    for context in (
        inspection.service.context,
        (await explained(world, "mine", "default/mine"))[1],
    ):
        assert (context.pods.count, context.claims.count) == (2, 1)
