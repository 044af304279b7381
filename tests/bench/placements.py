"""Placements a second behind a real kube-scheduler, and a burst's overfills."""

import asyncio
import time

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import decided, placed
from extender.sandbox.pools import Pool, storage_node
from tests.bench.helpers import start_module

CLAIM = "PersistentVolumeClaim"
PODS_FOR = {100: 500, 1000: 400, 2000: 400, 5000: 400}
ALONE = "scheduler alone"
ALONE_SMALLEST = "scheduler alone, smallest sample"
NOTHING = "do-nothing"
OURS = "ours"
SHORTLIST = "ours, --shortlist 1"
EVERY_NODE = "ours, every node"
VARIANTS = [ALONE, ALONE_SMALLEST, NOTHING, OURS, SHORTLIST, EVERY_NODE]
USUAL = [ALONE, ALONE_SMALLEST, OURS]
PERCENTAGES = {ALONE: 0, EVERY_NODE: 100}
"""The others have the shipped `percentageOfNodesToScore`. 0 is kube-scheduler's default."""
NEW, POLICIES = "new claims", "policies"
PINNED, ARRIVING, UNMARKED = "pinned", "pinned, arriving", "pinned, no node affinity"
LOADS = {1000: {NEW: USUAL}, 2000: {PINNED: [ALONE, OURS]}, 5000: {NEW: USUAL}}
ALL_LOADS = {
    100: {NEW: [ALONE, NOTHING, OURS, SHORTLIST]},
    1000: {NEW: VARIANTS, POLICIES: [ALONE, OURS]},
    2000: {PINNED: [ALONE, OURS], ARRIVING: [ALONE, OURS], UNMARKED: [ALONE, OURS]},
    5000: {NEW: VARIANTS},
}
NEAR_ANCHOR = {
    "rules": "[{name: topology-distance, request: zone, limit: region}]",
    "peers": "app=anchor",
}


async def start(cluster, variant):
    plane = cluster.plane
    sample = {"percentageOfNodesToScore": PERCENTAGES[variant]} if variant in PERCENTAGES else {}
    if variant in (ALONE, ALONE_SMALLEST):
        cluster.scheduler = plane.start_scheduler("", lambda c: c.update(sample, extenders=[]))
        return [cluster.scheduler]
    if variant == NOTHING:
        extender, port = await start_module("do_nothing", plane.folder)
        plane.processes.append(extender)
        two_verbs = {"prioritizeVerb": "prioritize", "bindVerb": "", "preemptVerb": ""}
        url = f"http://127.0.0.1:{port}"
        return [extender, plane.start_scheduler(url, lambda c: c["extenders"][0].update(two_verbs))]
    flags = ["--startup-quiet=0", *["--shortlist=1"] * (variant == SHORTLIST)]
    await cluster.start(*flags, adjust=lambda config: config.update(sample))
    return [cluster.extender, cluster.scheduler]


async def moments_placed(api, load, count):
    """When each pod was placed: a new claim gets its node, or any other pod is bound."""
    moments = {}
    async for _, raw in api.watch(CLAIM if load == NEW else "Pod"):
        metadata = raw["metadata"]
        done = SELECTED_NODE in metadata.get("annotations", {}) or raw["spec"].get("nodeName")
        if done and metadata["name"] != "anchor":
            moments.setdefault(metadata["name"], time.perf_counter())
            if len(moments) == count:
                return list(moments.values())
    raise RuntimeError("the watch ended")


async def _run(cluster, load, variant, count):
    api, names = cluster.api, [f"p{number}" for number in range(count)]
    if load == NEW:
        await cluster.submit([objects.claim(name, "1Gi") for name in names])
    elif load == POLICIES:
        await api.create(objects.pod("anchor", labels={"app": "anchor"}, nodeName="n0"))
        await cluster.create_all(objects.pod(name, annotations=NEAR_ANCHOR) for name in names)
    elif load != ARRIVING:
        await cluster.create_all(objects.pod(name, name) for name in names)
    watching = asyncio.create_task(moments_placed(api, load, count))
    processes = await start(cluster, variant)
    began = None
    if load == ARRIVING:
        await api.create(objects.pod("anchor"))
        await placed(api, "anchor")
        began = time.perf_counter()
        await cluster.create_all(objects.pod(name, name) for name in names)
    moments = await asyncio.wait_for(watching, 300)
    for process in processes:
        process.kill()
    await asyncio.gather(api.delete("Pod"), *([api.delete(CLAIM)] if load == NEW else []))
    return count / (moments[-1] - began) if began else (count - 1) / (moments[-1] - moments[0])


async def _pin(cluster, count, size, *, with_affinity):
    for number in range(count):
        node = f"n{number * size // count}"
        term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [term]}]}}
        spec = {"nodeAffinity": affinity} if with_affinity else {}
        await cluster.api.create(
            objects.local_volume(f"v{number}", GIB, [node]),
            objects.merged(objects.persistent_volume(f"v{number}", GIB), {"spec": spec}),
            objects.bound_claim(f"p{number}", GIB, f"v{number}"),
        )


async def add_nodes(cluster, numbers):
    await cluster.create_all(objects.zoned_node(f"n{n}", f"zone{n % 3}") for n in numbers)
    await cluster.create_all(storage_node(f"n{n}", {"HDD": Pool(1000 * GIB)}) for n in numbers)


async def measure(cluster, loads, rounds):
    """Rates by load and variant. The variants alternate, so that drift hits them alike."""
    results, existing = {}, 0
    for size in sorted(loads):
        await add_nodes(cluster, range(existing, size))
        existing, count = size, PODS_FOR[size]
        for load, variants in loads[size].items():
            if load.startswith(PINNED):
                await _pin(cluster, count, size, with_affinity=load != UNMARKED)
            rates = results[f"{size:,} nodes, {load}"] = {variant: [] for variant in variants}
            for _ in range(rounds):
                for variant in variants:
                    pods = count // 4 if variant == EVERY_NODE else count
                    rates[variant].append(await _run(cluster, load, variant, pods))
            rounded = {name: [round(rate) for rate in each] for name, each in rates.items()}
            print(f"{size:,} nodes, {load}: {rounded}", flush=True)
            for kind in (CLAIM, "PersistentVolume", "LocalVolume"):
                await cluster.api.delete(kind)
    return results


async def burst(cluster):
    await cluster.add_nodes(10, 100)
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{number}", "30Gi") for number in range(60)])
    bound = sum(bool(each.node) for each in (await decided(cluster.api, names)).values())
    return {"pods bound": bound, "overfills": len(cluster.storage.overfills)}
