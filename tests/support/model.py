"""Asks the model of a World's cluster, by node names."""

from extender.engine.plugins import PluginResult
from extender.kube.fields import Fields
from extender.pods.cluster.deferred import WorkLimit
from extender.pods.cluster.pod import read_pod
from extender.sandbox import objects
from extender.sandbox.objects import merged
from tests.support.world import World

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
ZONES = {"a": "x", "b": "x", "c": "y"}


def small_cluster():
    """Three nodes of 4 CPUs and 256Gi, in the zones of ZONES."""
    world = World()
    world.add(*(objects.node(name, "4", {ZONE: zone}) for name, zone in ZONES.items()))
    return world


def raw_pod(name, app="db", *, metadata=None, status=None, **spec):
    pod = objects.pod(name, labels={"app": app}, **spec)
    return merged(pod, {"metadata": metadata or {}, "status": status or {}})


def record(name="new", app="db", **options):
    """A pod as a verb would bring it."""
    return read_pod(Fields(raw_pod(name, app, **options)))


def owned_by(kind, uid="set"):
    return {"ownerReferences": [{"kind": kind, "uid": uid, "controller": True}]}


def term(app, key=HOST, **fields):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key, **fields}


def required(kind, *terms):
    return {kind: {REQUIRED: list(terms)}}


def preferred(kind, one_term, weight=10):
    return {kind: {PREFERRED: [{"weight": weight, "podAffinityTerm": one_term}]}}


def spread(app, key=ZONE, when="DoNotSchedule", **fields):
    return [{**term(app, key), "maxSkew": 1, "whenUnsatisfiable": when, **fields}]


def work_in(world):
    return WorkLimit(world.context.deferred, PluginResult(), "default")


def by_node(world, values):
    index = world.context.index
    return {name: int(values[index.find(name)]) for name, _ in sorted(world.context.nodes.items())}


def feasible_nodes(world, pod, model=None):
    mask = (model or world.context.model).feasible(pod, work_in(world))
    return sorted(world.context.index.names[at] for at in mask.nonzero()[0])


def feasible(world, pod, model=None):
    """The names, run together."""
    return "".join(feasible_nodes(world, pod, model))


def scores(world, pod, among="abc", model=None):
    """Each node's points above those of the lowest."""
    mask = world.context.index.only(among)
    points = by_node(world, (model or world.context.model).scores(pod, mask, work_in(world)))
    return [points[name] - min(points[each] for each in among) for name in among]
