"""Crowds of pods that cannot be decided at once. Each yields when a plain pod may be sent."""

import asyncio
import contextlib
import itertools

from extender.sandbox import objects
from tests.support.providers import StandInServer, serving
from tests.support.waiting import eventually

CLAIM = "PersistentVolumeClaim"
URGENT = {"priorityClassName": "urgent"}
NODES = 10
PRICED = {"rules": "[{name: latency}]"}


def claims(prefix, count, size, storage_class="hdd"):
    return [objects.claim(f"{prefix}{number}", size, storage_class) for number in range(count)]


def held_everywhere(name, size):
    """It opts out of steering, so any node with room may get a replica."""
    skip = {"hwameistor.io/skip-affinity-annotations": "true"}
    return objects.merged(
        objects.claim(name, size, "mirrored"), {"metadata": {"annotations": skip}}
    )


async def started(cluster, *flags, cpu="64"):
    """Past the start-up of both processes, so that neither is timed."""
    nodes = await cluster.add_nodes(NODES, 100, cpu)
    await cluster.start(*flags)
    await cluster.submit(claims("first", 1, "4Mi"), cpu="0")
    await cluster.bound(1)
    return nodes


@contextlib.asynccontextmanager
async def preemptors(cluster):
    """Every node's CPU is taken, and its room is held for the replicas of a stalled claim."""
    nodes = await started(cluster, cpu="1")
    await cluster.create_all(objects.pod(f"on-{n}", cpu="1", nodeName=n) for n in nodes)
    cluster.storage.working.clear()
    await cluster.submit([held_everywhere("pair0", "60Gi")], cpu="0")
    await cluster.metric_reaches("extender_holds", 1)
    await cluster.submit(claims("crowd", 10, "60Gi"), cpu="1", **URGENT)
    yield


@contextlib.asynccontextmanager
async def provider(cluster, delay=0.2, count=100, cost=0):
    async with serving(StandInServer()) as server:
        nodes = await started(cluster, f"--provider=latency={server.address}")
        server.costs["latency"], server.delay = dict.fromkeys(nodes, cost), delay
        await cluster.create_all(
            objects.pod(f"crowd{n}", annotations=PRICED, **URGENT) for n in range(count)
        )
        yield


@contextlib.asynccontextmanager
async def churn(cluster):
    async def come_and_go():
        for number in itertools.count():
            await cluster.api.create(objects.claim(f"churn{number}", "1Gi"))
            await asyncio.sleep(0.5)
            await cluster.api.delete(CLAIM, f"churn{number}")

    task = asyncio.create_task(come_and_go())
    try:
        yield
    finally:
        task.cancel()


async def all_refused(cluster, count):
    """kube-scheduler writes each pod's first refusal, whatever the extender does."""

    async def enough():
        return await cluster.metric("extender_waiting_pods") >= count

    await eventually(enough, f"{count} pods to wait", 300)


@contextlib.asynccontextmanager
async def too_large(cluster, count=2000):
    await started(cluster)
    async with churn(cluster):
        await cluster.submit(claims("crowd", count, "500Gi"), **URGENT)
        await all_refused(cluster, count)
        yield


@contextlib.asynccontextmanager
async def behind_a_hold(cluster, count=2000):
    await started(cluster)
    cluster.storage.working.clear()
    await cluster.submit([held_everywhere("pair0", "60Gi")])
    await cluster.metric_reaches("extender_holds", 1)
    async with churn(cluster):
        await cluster.submit(claims("crowd", count, "60Gi"), **URGENT)
        await all_refused(cluster, count)
        yield


@contextlib.asynccontextmanager
async def refused_by_a_provider(cluster, count=1000):
    async with provider(cluster, count=count, cost=-1), churn(cluster):
        await all_refused(cluster, count)
        yield


@contextlib.asynccontextmanager
async def long_annotations(cluster, count=100):
    await started(cluster)
    await cluster.create_all(
        objects.pod(f"crowd{n}", annotations={"rules": f"[{n}{',a' * 4000}]"}, **URGENT)
        for n in range(count)
    )
    yield


@contextlib.asynccontextmanager
async def peers(cluster, count=200):
    await started(cluster)
    annotations = {"rules": "[{name: topology-distance}]", "peers": "app=crowd"}
    await cluster.create_all(
        objects.pod(f"crowd{n}", labels={"app": "crowd"}, annotations=annotations, **URGENT)
        for n in range(count)
    )
    yield


@contextlib.asynccontextmanager
async def replicated(cluster, count=100):
    await started(cluster)
    await cluster.submit(claims("crowd", count, "30Gi", "mirrored"), **URGENT)
    yield


CROWDS = {
    "10 preemptors wait for held room": preemptors,
    "100 pods use a provider that takes 200 ms": provider,
    "100 pods use a provider that takes 40 ms": lambda cluster: provider(cluster, delay=0.04),
    "100 pods use a provider that hangs": lambda cluster: provider(cluster, delay=3600),
    "100 pods want more replicated volumes than fit": replicated,
    "200 pods are each other's peers": peers,
    "100 pods have 8,000 characters of rules": long_annotations,
    "1,000 pods are refused by a provider": refused_by_a_provider,
    "2,000 pods do not fit": too_large,
    "2,000 pods wait for held room": behind_a_hold,
}
