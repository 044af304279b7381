"""A check that is skipped for a pod must have had nothing to say."""

from itertools import combinations

from extender.engine.nodes import Candidates
from extender.pods.rules import About
from extender.pods.volumes.demand import Demand
from extender.sandbox.objects import GIB, clone_source, snapshot_source
from extender.sandbox.pools import Disks, disk_node
from tests.support.world import NODES

CLAIMS = ["plain", "one", "two", "selected", "mirrored", "restore", "clone", "raw"]


def test_running_every_check_changes_nothing(world, monkeypatch):
    world.nodes(100)
    world.add(disk_node("a", {"HDD": Disks([10 * GIB])}))
    world.bound("one", ["a"])
    world.bound("two", ["a", "b"], published="a")
    world.snapshot("nightly", "one", ["a"])
    world.claim("plain", 1)
    world.claim("selected", 1)
    world.select("selected", "a")
    world.claim("mirrored", 1, "mirrored")
    world.claim("restore", 1, dataSource=snapshot_source("nightly"))
    world.claim("clone", 1, dataSource=clone_source("one"))
    world.claim("raw", 1, "raw")
    offered = Candidates(world.context.index, NODES).mask()

    def findings(claims):
        (found,) = world.pipeline.decider.decide(
            world.pod_in("default", *claims), offered
        ).assessments
        conditions = [(each.refusal.reason, each.passes.tolist()) for each in found.conditions]
        return conditions, found.depends_on, found.demand.kinds

    pods = [*combinations(CLAIMS, 1), *combinations(CLAIMS, 2)]
    skipping = [findings(claims) for claims in pods]
    assert set().union(*(kinds for *_, kinds in skipping)) == set(About)
    monkeypatch.setattr(Demand, "kinds", frozenset(About))
    assert [findings(claims)[:2] for claims in pods] == [each[:2] for each in skipping]
