"""What sampling costs: how good the chosen nodes are, beside those of a look at every node."""

from statistics import mean

from extender.sandbox import objects
from extender.sandbox.objects import SELECTED_NODE
from tests.bench.placements import (
    CLAIM,
    EVERY_NODE,
    NEW,
    OURS,
    SMALLEST,
    add_nodes,
    moments_placed,
    start,
)

PODS = 60
ON_THE_ANCHOR = {
    "rules": "[{name: topology-distance, request: node, limit: region}]",
    "peers": "app=anchor",
}


def _gib(number):
    """Pools of 100 to 1,099 GiB, in no order."""
    return 100 + number * 389 % 1000


async def _run(cluster, variant):
    api, names = cluster.api, [f"p{number}" for number in range(PODS)]
    await cluster.submit([objects.claim(name, "50Gi") for name in names])
    processes = await start(cluster, variant)
    await moments_placed(api, NEW, PODS)
    pools = [_gib(int(each[SELECTED_NODE][1:])) for each in (await cluster.annotations()).values()]
    await api.create(objects.pod("anchor", labels={"app": "anchor"}, nodeName="n0"))
    await cluster.create_all(objects.pod(f"near-{n}", annotations=ON_THE_ANCHOR) for n in names)
    near = [node for name, node in (await cluster.bound(PODS + 1)).items() if name != "anchor"]
    for process in processes:
        process.kill()
    for kind in ("Pod", CLAIM):
        await api.delete(kind)
    in_zone = sum(int(node[1:]) % 3 == 0 for node in near)
    return [mean(pools), min(pools), 100 * near.count("n0") / PODS, 100 * in_zone / PODS]


async def measure(cluster, sizes=(1000, 5000)):
    results, existing = {}, 0
    for size in sizes:
        await add_nodes(cluster, range(existing, size), _gib)
        existing = size
        for variant in (SMALLEST, OURS, EVERY_NODE):
            results[f"{size:,} nodes, {variant}"] = await _run(cluster, variant)
    for kind in ("Node", "LocalStorageNode"):
        await cluster.api.delete(kind)
    return results
