"""A driver and a rule from outside the package, written as the architecture page says."""

from extender.engine.plugins import NodeFilter
from extender.engine.rules import rule
from extender.kube.resources import Resource
from extender.pods.scheduling.assembly import DRIVERS
from extender.pods.volumes.driver import Driver
from extender.pods.volumes.reasons import refusal
from extender.pods.volumes.rules import RULES
from extender.pods.volumes.volume import NewVolume, PlacedVolume, Pool, PoolKind

SHELVES = Resource("Shelf", "toy.example/v1", "shelves", custom=True)
BOXES = Resource("Box", "toy.example/v1", "boxes", custom=True)
WOODEN = PoolKind("toy/bytes", "wooden")


def read_shelf(shelf):
    return Pool(shelf.integer("total"), shelf.integer("free"), frozenset(shelf.texts("boxes")))


def read_box(box):
    return PlacedVolume((box.text("node"),), WOODEN, box.integer("size"))


class Toy(Driver):
    def __init__(self, storage):
        watch = storage.context.cache.watch
        watch(SHELVES, read_shelf).subscribe(
            lambda node, _, pool: storage.report("toy", node, {WOODEN: pool} if pool else {})
        )
        storage.follow(watch(BOXES, read_box), lambda box: box)

    def owns(self, provisioner):
        return provisioner == "toy.example"

    def plan(self, claim, _storage_class):
        return NewVolume(claim, WOODEN, claim.size)


@rule(
    "wet-paint",
    requires="The node is not labelled paint=wet",
    waits_for="the paint to dry",
    remedy="remove the label",
)
def wet_paint(cycle):
    nodes = {name: cycle.lookup.find(cycle.context.nodes, name) for name in cycle.index.names}
    wet = (name for name, node in nodes.items() if node and node.labels.get("paint") == "wet")
    if claims := [volume.claim for volume in cycle.demand.new]:
        yield NodeFilter(~cycle.index.only(wet), refusal(wet_paint, claims, "the paint is wet"))


PARTS = {"drivers": [*DRIVERS, Toy], "rules": [*RULES, wet_paint]}
