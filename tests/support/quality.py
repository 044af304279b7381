"""How well pods are placed on a large random cluster, judged by the objects alone.

Each kind of pod has one wish, which it may be denied. Its mark is the share of those pods that got
their wish, in percent. The mark of plain claims is the mean size of their pools, in GiB.
"""

from dataclasses import dataclass
from random import Random
from statistics import mean

from extender.sandbox import objects
from extender.sandbox.objects import GIB, merged
from extender.sandbox.outcomes import outcomes
from extender.sandbox.pools import Pool, storage_node
from tests.support.waiting import eventually
from tests.support.wishes import HOSTNAME, ZONE, avoiding, following, preferring, spread_over

EACH = 6
POOL = "mean pool, GiB"
SOFT_TAINT = {"key": "spare", "effect": "PreferNoSchedule"}


@dataclass
class Node:
    zone: str
    gib: int
    tainted: bool


class RandomCluster:
    def __init__(self, seed):
        """Few pools are large, and a third of the nodes, the largest among them, are tainted."""
        random = Random(seed)
        self.nodes = {
            f"n{number}": Node(
                zone=f"z{number if number < EACH else random.randrange(3)}",
                gib=100 + int(1900 * random.random() ** 8),
                tainted=random.random() < 1 / 3 and number >= EACH,
            )
            for number in range(random.randint(300, 600))
        }
        self.nodes[f"n{EACH}"] = Node("z0", 2200, tainted=True)
        untainted = [name for name, node in self.nodes.items() if not node.tainted]
        self.anchor, *self.favourites = random.sample(untainted, 3)

    async def create(self, cluster):
        await cluster.create_all(
            merged(objects.zoned_node(name, node.zone), {"spec": {"taints": taints}})
            for name, node in self.nodes.items()
            for taints in [[SOFT_TAINT] * node.tainted]
        )
        await cluster.create_all(
            storage_node(name, {"HDD": Pool(node.gib * GIB)}) for name, node in self.nodes.items()
        )

    def kinds(self):
        """Each with its pods' spec, and how many of the pods on some nodes have their wish."""
        near = {"rules": "[{name: topology-distance, request: node}]", "peers": "app=anchor"}

        def on(*wanted):
            return lambda nodes: sum(node in wanted for node in nodes)

        def zones(nodes):
            return len({self.nodes[node].zone for node in nodes})

        def untainted(nodes):
            return sum(not self.nodes[node].tainted for node in nodes)

        return {
            "node-affinity": ({"affinity": preferring(*self.favourites)}, on(*self.favourites)),
            "pod-affinity": ({"affinity": following("anchor", HOSTNAME)}, on(self.anchor)),
            "anti-affinity": ({"affinity": avoiding("anti-affinity", ZONE)}, zones),
            "spread": ({"topologySpreadConstraints": spread_over("spread", ZONE)}, zones),
            "policy": ({"annotations": near}, on(self.anchor)),
            "no-soft-taint": ({}, untainted),
        }

    async def marks(self, cluster):
        """Submits the pods to the running scheduler, in a random order. No volume is made."""
        api, kinds = cluster.api, self.kinds()
        pods = [(f"{kind}-{number}", kind) for kind in kinds for number in range(EACH)]
        Random(0).shuffle(pods)
        # A pod that follows a policy's peer has no claim, since room would outweigh a request.
        claims = {name: [name] * (kind != "policy") for name, kind in pods}
        await api.create(objects.pod("anchor", labels={"app": "anchor"}, nodeName=self.anchor))
        await cluster.create_all(objects.claim(name, "5Gi") for name, _ in pods if claims[name])
        for name, kind in pods:
            await api.create(
                objects.pod(name, *claims[name], labels={"app": kind}, **kinds[kind][0])
            )

        async def all_placed():
            found = {name: each.node for name, each in (await outcomes(api)).items() if each.node}
            found |= await cluster.selected_nodes()
            return len(found) > len(pods) and found

        placed = await eventually(all_placed, "every pod to have a node", 120)
        nodes = {kind: [placed[name] for name, its in pods if its == kind] for kind in kinds}
        marks = {kind: 100 * met(nodes[kind]) / EACH for kind, (_, met) in kinds.items()}
        return marks | {POOL: mean(self.nodes[node].gib for node in nodes["no-soft-taint"])}
