"""How good the chosen nodes are, beside those of a look at every node. See support/quality.py."""

from statistics import mean

from tests.bench.placements import ALONE, EVERY_NODE, OURS, start
from tests.support.quality import RandomCluster


async def measure(cluster, seeds=(1, 2, 3)):
    runs = {variant: [] for variant in (ALONE, OURS, EVERY_NODE)}
    for scenario in map(RandomCluster, seeds):
        await scenario.create(cluster)
        for variant, marks in runs.items():
            await start(cluster, variant)
            marks.append(await scenario.marks(cluster))
            await cluster.stop_and_delete_pods()
        for kind in ("Node", "LocalStorageNode"):
            await cluster.api.delete(kind)
    return {
        variant: {kind: mean(each[kind] for each in marks) for kind in marks[0]}
        for variant, marks in runs.items()
    }
