"""A burst on a CSI driver whose figure is 5 s late, with the extender and without."""

import asyncio
import time

from extender.sandbox.background import bytes_in
from extender.sandbox.csi import CsiDriver
from extender.sandbox.objects import GIB
from tests.bench.placements import ALONE, OURS, start
from tests.support.cluster import borrowed
from tests.support.crowds import claims
from tests.support.waiting import eventually

NODES, FITTING = 10, 30


async def _burst(cluster, variant):
    async with CsiDriver(cluster.api).running() as driver:
        await driver.install()
        await asyncio.gather(*(driver.add_pool([f"n{n}"], 100 * GIB) for n in range(NODES)))
        await start(cluster, variant)
        await cluster.submit(claims("warm-up", 1, "4Mi", "lvm"))
        await cluster.bound(1)
        began = time.perf_counter()
        await cluster.submit(claims("c", 2 * FITTING, "30Gi", "lvm"))
        await cluster.bound(FITTING + 1, timeout=300)
        seconds = time.perf_counter() - began

        async def all_published():
            figures = await cluster.api.items("CSIStorageCapacity")
            return all(bytes_in(each["capacity"]) < 30 * GIB for each in figures)

        # Until then, kube-scheduler can send more claims to the full nodes.
        await eventually(all_published)
        return seconds, len(driver.failed)


async def measure(plane, rounds):
    """By variant: each round's seconds to fill the pools, and its failed provisions."""
    results = {ALONE: [], OURS: []}
    for _ in range(rounds):
        for variant, runs in results.items():
            async with borrowed(plane) as cluster:
                runs.append(await _burst(cluster, variant))
    return results
