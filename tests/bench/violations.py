"""Placements a second while the extender monitors the policies of many running pods.

The same pods run throughout, and only their offers come and go. The new pods share their namespace,
so each placement has it judged again.
"""

import asyncio
import time
from statistics import median

from extender.sandbox import objects
from extender.sandbox.api import path_of
from extender.sandbox.objects import offer, policy, target

PLAIN, MONITORED = "under no policy", "under policies"
PODS_PER_APP = 50
PODS_PER_NODE = 10
ZONES = 3


def _running_pod(number, nodes):
    """Apps 2n and 2n+1 are peers, and share a zone unless n is 0. No two pods' labels are equal."""
    app = number // PODS_PER_APP
    zone = 1 if app == 1 else app // 2 % ZONES
    node = number % (nodes // ZONES) * ZONES + zone
    labels = {"app": f"app{app}", "member": str(number)}
    return objects.pod(f"r{number}", labels=labels, nodeName=f"n{node}")


async def _moments_bound(api, count):
    moments = {}
    async for _, pod in api.watch("Pod", labelSelector="new"):
        if pod["spec"].get("nodeName"):
            moments.setdefault(pod["metadata"]["name"], time.perf_counter())
            if len(moments) == count:
                return list(moments.values())
    raise RuntimeError("the watch ended")


async def _rate(cluster, count, violating):
    api = cluster.api
    await cluster.create_all(objects.pod(f"p{n}", labels={"new": "yes"}) for n in range(count))
    await cluster.start("--startup-quiet=0", scheduler=False)
    await cluster.metric_reaches("extender_policy_violations", violating)
    watching = asyncio.create_task(_moments_bound(api, count))
    cluster.start_scheduler()
    moments = await asyncio.wait_for(watching, 300)
    for process in (cluster.extender, cluster.scheduler):
        process.kill()
    await api.call("DELETE", path_of("Pod"), labelSelector="new", gracePeriodSeconds="0")
    return (count - 1) / (moments[-1] - moments[0])


async def measure(cluster, running, rounds):
    """Rates by variant. The variants alternate, so that drift hits them alike."""
    pairs = max(running // (2 * PODS_PER_APP), 1)
    running = pairs * 2 * PODS_PER_APP
    nodes = running // PODS_PER_NODE
    await cluster.create_all(objects.zoned_node(f"n{n}", f"zone{n % ZONES}") for n in range(nodes))
    await cluster.api.create(policy("near", ("topology-distance", "node", "zone")))
    for first in range(0, running, 1000):
        numbers = range(first, min(first + 1000, running))
        await cluster.create_all(_running_pod(number, nodes) for number in numbers)
    offers = [
        offer(f"o{n}", ["near"], target(app=f"app{2 * n}"), target(app=f"app{2 * n + 1}"))
        for n in range(pairs)
    ]
    rates = {PLAIN: [], MONITORED: []}
    for _ in range(rounds):
        rates[PLAIN].append(await _rate(cluster, running // 10, violating=0))
        await cluster.create_all(offers)
        rates[MONITORED].append(await _rate(cluster, running // 10, violating=2 * PODS_PER_APP))
        await cluster.api.delete("ConstraintPolicyOffer")
    return {"running": running, "rates": rates}


def table(result):
    rates = result["rates"]
    rows = [f"| Beside {result['running']:,} running pods | A second | Ratio |", "| --- " * 3 + "|"]
    for variant, series in rates.items():
        ratios = [ours / plain for ours, plain in zip(series, rates[PLAIN], strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append(f"| {variant} | {median(series):.0f} | {spread} |")
    return "\n".join(rows)
