"""A World that can list its objects, and whose storage nodes report the volumes put on them."""

from extender.sandbox import objects
from extender.sandbox.api import path_of
from extender.sandbox.objects import GIB, merged
from extender.sandbox.pools import Pool, storage_node
from tests.support.advice import ask
from tests.support.world import World

READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
DEAD = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
_LISTED = ("Node", "Pod", "StatefulSet", "PodDisruptionBudget")


class Site(World):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.pools = {}
        get_one = self.client.get

        async def get(path, query=None, timeout=None):
            for kind in _LISTED:
                if path in (path_of(kind, "", ""), path_of(kind)):
                    return {"items": [o for o in self.client.objects.values() if o["kind"] == kind]}
            return await get_one(path)

        self.client.get = get

    def add_node(self, name, gib=100, cpu="4", **labels):
        self.pools[name] = Pool(gib * GIB)
        self.add(objects.node(name, cpu, labels), storage_node(name, {"HDD": self.pools[name]}))

    def volume(self, claim, nodes, gib, **options):
        self.bound(claim, nodes, gib, **options)
        for node in nodes:
            self.pools[node].put(f"lv-{claim}", gib * GIB)
            self.add(storage_node(node, {"HDD": self.pools[node]}))

    def run(self, name, node, *claims, kind="StatefulSet", **spec):
        """A Ready pod of the workload that its name starts with. With no node, it waits."""
        app = name.partition("-")[0]
        owner = {"kind": kind, "uid": f"uid-{app}", "controller": True}
        pod = objects.pod(name, *claims, labels={"app": app}, nodeName=node, **spec)
        status = READY if node else {}
        self.add(merged(pod, {"metadata": {"ownerReferences": [owner]}, "status": status}))

    def budget(self, app, allowed, healthy=2, expected=3):
        figures = {"desiredHealthy": healthy, "expectedPods": expected}
        status = {"disruptionsAllowed": allowed, **figures}
        self.write(objects.budget(app) | {"status": status})

    async def plan(self, *words):
        answer = await ask(self, *words, "-o", "json")
        assert (self.client.created, self.client.patched) == ([], [])
        return answer.json | {"status": answer.status}


def outcomes(plan):
    """By the name of each pod, and of each claim."""
    found = {each["pod"]: (each["outcome"], each["node"]) for each in plan["pods"]}
    for each in plan.get("volumes", ()):
        found[each["claim"] or each["volume"]] = (each["outcome"], each["to"])
    return {name.removeprefix("default/"): each for name, each in found.items()}
