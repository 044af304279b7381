"""Placements a second behind a real kube-scheduler, and a burst's overfills."""

import asyncio
import time

from extender.sandbox import objects
from extender.sandbox.objects import GIB, SELECTED_NODE
from extender.sandbox.outcomes import decided
from extender.sandbox.pools import Pool, storage_node
from tests.bench.helpers import start_module

CLAIM = "PersistentVolumeClaim"
PODS_FOR = {100: 500, 1000: 200, 5000: 70}
ALONE = "scheduler alone"
NO_SCORES = "do-nothing, no scores"
NOTHING = "do-nothing"
OURS = "ours"
SHORTLIST = "ours, --shortlist 32"
VARIANTS = [ALONE, NO_SCORES, NOTHING, OURS, SHORTLIST]
NEAR_ANCHOR = {
    "rules": "[{name: topology-distance, request: zone, limit: region}]",
    "peers": "app=anchor",
}


async def start(cluster, variant):
    plane = cluster.plane
    if variant == ALONE:
        return [plane.start_scheduler("", lambda config: config.pop("extenders"))]
    if variant in (NOTHING, NO_SCORES):
        flags = ["--no-scores"] * (variant == NO_SCORES)
        extender, port = await start_module("do_nothing", plane.folder, *flags)
        plane.processes.append(extender)
        two_verbs = {"bindVerb": "", "preemptVerb": ""}
        url = f"http://127.0.0.1:{port}"
        return [extender, plane.start_scheduler(url, lambda c: c["extenders"][0].update(two_verbs))]
    await cluster.start("--startup-quiet=0", *["--shortlist=32"] * (variant == SHORTLIST))
    return [cluster.extender, cluster.scheduler]


async def moments_placed(api, load, count):
    """When each pod was placed: a new claim gets its node, or any other pod is bound."""
    moments = {}
    async for _, raw in api.watch(CLAIM if load == "new claims" else "Pod"):
        metadata = raw["metadata"]
        done = SELECTED_NODE in metadata.get("annotations", {}) or raw["spec"].get("nodeName")
        if done and metadata["name"] != "anchor":
            moments.setdefault(metadata["name"], time.perf_counter())
            if len(moments) == count:
                return list(moments.values())
    raise RuntimeError("the watch ended")


async def _run(cluster, load, variant, count):
    api, names = cluster.api, [f"p{number}" for number in range(count)]
    if load == "new claims":
        await cluster.submit([objects.claim(name, "1Gi") for name in names])
    elif load == "bound volumes":
        await cluster.create_all(objects.pod(name, name) for name in names)
    else:
        await api.create(objects.pod("anchor", labels={"app": "anchor"}, nodeName="n0"))
        await cluster.create_all(objects.pod(name, annotations=NEAR_ANCHOR) for name in names)
    watching = asyncio.create_task(moments_placed(api, load, count))
    processes = await start(cluster, variant)
    moments = await asyncio.wait_for(watching, 300)
    for process in processes:
        process.kill()
    await asyncio.gather(api.delete("Pod"), *([api.delete(CLAIM)] if load == "new claims" else []))
    return (count - 1) / (moments[-1] - moments[0])


async def measure(cluster, sizes, rounds):
    """Rates by load and variant. The variants alternate, so that drift hits them alike."""
    results, existing = {}, 0
    for size in sizes:
        names = [f"n{number}" for number in range(existing, size)]
        existing, count = size, PODS_FOR[size]
        await cluster.create_all(
            objects.zoned_node(name, f"zone{at % 3}") for at, name in enumerate(names)
        )
        await cluster.create_all(storage_node(name, {"HDD": Pool(1000 * GIB)}) for name in names)
        for load in ["new claims", *["policies", "bound volumes"] * (size == 1000)]:
            variants = VARIANTS if load == "new claims" else [NO_SCORES, NOTHING, OURS]
            if load == "bound volumes":
                await cluster.create_all(
                    each
                    for n in range(count)
                    for each in (
                        objects.local_volume(f"v{n}", GIB, [f"n{n}"]),
                        objects.persistent_volume(f"v{n}", GIB),
                        objects.bound_claim(f"p{n}", GIB, f"v{n}"),
                    )
                )
            rates = results[f"{size:,} nodes, {load}"] = {variant: [] for variant in variants}
            for _ in range(rounds):
                for variant in variants:
                    rates[variant].append(await _run(cluster, load, variant, count))
            print(
                f"{size:,} nodes, {load}:",
                {k: [round(r, 1) for r in v] for k, v in rates.items()},
                flush=True,
            )
        for kind in (CLAIM, "PersistentVolume", "LocalVolume"):
            await cluster.api.delete(kind)
    return results


async def burst(cluster):
    await cluster.add_nodes(10, 100)
    await cluster.start()
    names = await cluster.submit([objects.claim(f"c{number}", "30Gi") for number in range(60)])
    bound = sum(bool(each.node) for each in (await decided(cluster.api, names)).values())
    return {"pods bound": bound, "overfills": len(cluster.storage.overfills)}
