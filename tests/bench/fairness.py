"""How long a plain pod waits behind each crowd, and what a tight burst costs."""

import asyncio
import time

from extender.sandbox import objects
from tests.bench.placements import NOTHING, OURS, moments_placed, start
from tests.bench.wake import first_seen
from tests.support import crowds
from tests.support.cluster import borrowed

PLAIN_PODS = 10
INTERVAL = 1.5
"""With that many pods, it covers kube-scheduler's longest backoff."""
GIVE_UP = 60
BURSTS = {"30 claims of 30 GiB": (30, 30, 90), "200 claims of 5 GiB": (200, 5, 100)}


async def _plain_wait(api, name):
    begun = time.perf_counter()
    await api.create(objects.pod(name, cpu="0"))
    bound = first_seen(api, "Pod", name, lambda pod: pod["spec"].get("nodeName"))
    try:
        return await asyncio.wait_for(bound, GIVE_UP) - begun
    except TimeoutError:
        return GIVE_UP


async def behind_crowds(plane):
    """Seconds for each plain pod, by crowd."""
    waits = {}
    for name, crowd in crowds.CROWDS.items():
        async with borrowed(plane) as cluster, crowd(cluster):
            waits[name] = []
            for number in range(PLAIN_PODS):
                waits[name].append(await _plain_wait(cluster.api, f"plain{number}"))
                await asyncio.sleep(INTERVAL)
        print(f"{name}:", [round(each, 2) for each in waits[name]], flush=True)
    return waits


async def _burst(plane, variant, count, size, pool):
    async with borrowed(plane) as cluster:
        await cluster.add_nodes(crowds.NODES, pool)
        if variant == NOTHING:  # Or its overfills would send claims back for ever.
            cluster.storage.working.clear()
        await cluster.submit(crowds.claims("c", count, f"{size}Gi"))
        watching = asyncio.create_task(moments_placed(cluster.api, "new claims", count))
        await start(cluster, variant)
        moments = await asyncio.wait_for(watching, 300)
        assert cluster.storage.overfills == []
        return moments[-1] - moments[0]


async def tight_bursts(plane, rounds):
    """Seconds from the first claim's node to the last, where the claims exactly fill the pools."""
    times = {name: {NOTHING: [], OURS: []} for name in BURSTS}
    for name, shape in BURSTS.items():
        for _ in range(rounds):
            for variant, series in times[name].items():
                series.append(await _burst(plane, variant, *shape))
        print(f"{name}:", times[name], flush=True)
    return times
