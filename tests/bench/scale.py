"""The verbs' latency, start-up and memory on 5,000 nodes, fed by a stand-in API server."""

import asyncio
import contextlib
import http.client
import os
import statistics
import time
from pathlib import Path
from random import Random

import orjson
from yarl import URL

from extender.cli import logs
from extender.sandbox import objects
from extender.sandbox.control_plane import Extender
from tests.bench.helpers import resident_megabytes, start_fake_api, start_module
from tests.support.world import World

NAMES = [f"n{number}" for number in range(5000)]
POD = orjson.loads((Path(__file__).parents[1] / "data/wire/filter.json").read_bytes())["Pod"]


def _body(name, claim, nodes):
    volumes = [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]
    pod = objects.merged(
        POD, {"metadata": {"name": name, "uid": name}, "spec": {"volumes": volumes}}
    )
    if name != "preemptor":
        return orjson.dumps({"Pod": pod, "Nodes": None, "NodeNames": nodes})
    victims = {node: {"Pods": [{"UID": node}], "NumPDBViolations": 0} for node in nodes}
    return orjson.dumps({"Pod": pod, "NodeNameToMetaVictims": victims})


# kube-scheduler filters in parallel, so its list comes in a new order each time.
BODIES = [_body(f"new{n}", f"new{n}", Random(n).sample(NAMES, len(NAMES))) for n in range(1, 51)]


def _post(connection, path, body=b""):
    start = time.perf_counter()
    connection.request("POST", path, body)
    response = connection.getresponse()
    reply = response.read()
    elapsed = time.perf_counter() - start
    assert response.status == 200, reply
    assert b'"Error":"' not in reply[-200:] or reply.endswith(b'"Error":""}'), reply[-200:]
    return elapsed * 1000


def _cycles(port, count, prioritize="/prioritize/relative"):
    """Milliseconds for filter, for prioritize, and for both."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        bodies = (BODIES[number % len(BODIES)] for number in range(count))
        pairs = [
            (_post(connection, "/filter", b), _post(connection, prioritize, b)) for b in bodies
        ]
    return [*zip(*pairs, strict=True), list(map(sum, pairs))]


def _summary(times):
    return {"p50": statistics.median(times), "p99": statistics.quantiles(times, n=100)[98]}


async def _launch(stack, folder, volumes, pods):
    kubeconfig, port = await start_fake_api(stack, folder, len(NAMES), volumes, pods, 0)
    extender = Extender(kubeconfig, folder, ["--startup-quiet=0", "--hold-timeout=1h"])
    stack.callback(extender.kill)
    start = time.perf_counter()
    await extender.launch()
    seconds = time.perf_counter() - start
    await asyncio.sleep(3)  # It checks every running pod's claim annotations first.
    return extender, URL(extender.url).port, port, seconds


def _refuse(port, numbers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for number in numbers:
            _post(connection, "/filter", _body(f"waiting{number}", "new0", NAMES[:10]))


async def measure(folder):
    with contextlib.ExitStack() as stack:
        nothing, nothing_port = await start_module("do_nothing", folder)
        stack.callback(nothing.kill)
        no_scores, no_scores_port = await start_module("do_nothing", folder, "--no-scores")
        stack.callback(no_scores.kill)
        _, small_port, _, _ = await _launch(stack, folder, 5_000, 15_000)
        extender, port, api_port, seconds = await _launch(stack, folder, 50_000, 150_000)
        _refuse(small_port, range(1_000))
        _refuse(port, range(10_000))

        samples = {each: ([], [], []) for each in (nothing_port, no_scores_port, small_port, port)}
        for _ in range(10):
            for each, series in samples.items():
                ours = each in (small_port, port)
                times = _cycles(each, 100) if ours else _cycles(each, 100, "/prioritize")
                for kept, new in zip(series, times, strict=True):
                    kept += new
        latency = {
            "filter": _summary(samples[port][0]),
            "prioritize": _summary(samples[port][1]),
            "filter, with a tenth of the volumes, pods and waiting pods": _summary(
                samples[small_port][0]
            ),
            "filter plus prioritize": _summary(samples[port][2]),
            "the same, do-nothing": _summary(samples[nothing_port][2]),
            "the same, do-nothing with no scores": _summary(samples[no_scores_port][2]),
        }
        api = stack.enter_context(
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", api_port))
        )
        for mode, name in [
            ("events", "the same, with 1,000 events a second"),
            ("relist", "the same, during a relist"),
        ]:
            _post(api, f"/mode/{mode}")
            await asyncio.sleep(1)
            latency[name] = _summary(_cycles(port, 1000)[2])
        _post(api, "/mode/quiet")
        peak = resident_megabytes(extender.pid)
        connection = stack.enter_context(
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", small_port))
        )
        preempt = _body("preemptor", "new1", NAMES)
        latency["preempt, with a victim on every node"] = _summary(
            [_post(connection, "/preempt", preempt) for _ in range(50)]
        )
        bind = orjson.dumps(
            {"PodName": "p0", "PodNamespace": "default", "PodUID": "0" * 31, "Node": "n0"}
        )
        latency["bind"] = _summary([_post(connection, "/bind", bind) for _ in range(500)])
        return {"latency": latency, "seconds to ready": seconds, "peak megabytes": peak}


async def churn(count):
    """In this process: half of the pods are placed, and half are refused. All are then deleted."""
    logs.configure("error")
    world, memory = World(), {}
    world.nodes(100)
    for number in range(1, count + 1):
        name = f"p{number}"
        world.claim(name, 1 if number % 2 else 500)
        if (await world.pipeline.filter(world.pod(name, name), ["a", "b", "c"])).passed:
            world.select(name, "a")
        world.delete("Pod", name)
        world.delete("PersistentVolumeClaim", name)
        if number % 50 == 0:
            world.advance(1)
        if number in (count // 5, count):
            memory[f"megabytes after {number:,} pods"] = resident_megabytes(os.getpid(), "VmRSS")
    left = {
        "holds left": world.metric("extender_holds"),
        "entries left": world.metric("extender_waiting_pods"),
    }
    return memory | left
