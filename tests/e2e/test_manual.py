"""The manual's `console` blocks are what the commands print, with the chart installed."""

import asyncio
import shlex

from extender.sandbox import objects
from extender.sandbox.kubelets import Kubelets, is_ready
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import outcomes
from extender.sandbox.provisioner import Provisioner
from tests.support.manual import transcripts
from tests.support.random_clusters import stateful_set
from tests.support.waiting import eventually

NODES = {"node-a": 100 * GIB, "node-b": 100 * GIB, "node-c": 150 * GIB}
VOLUMES = {
    "data-orders-0": (30 * GIB, ["node-a"]),
    "archive": (20 * GIB, ["node-a"]),
    "data-search-0": (40 * GIB, ["node-b"]),
    "data-reports-0": (10 * GIB, ["node-b"]),
}


async def start_workload(api, name, cpu):
    """A StatefulSet and its one pod, since this control plane runs no StatefulSet controller."""
    template = objects.pod(name, cpu=cpu, labels={"app": name})
    created = await api.create(stateful_set(template, 1))
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name, "controller": True}
    pod = objects.pod(f"{name}-0", f"data-{name}-0", cpu=cpu, labels={"app": name})
    pod["metadata"]["ownerReferences"] = [{**owner, "uid": created["metadata"]["uid"]}]
    await api.create(pod)


async def set_the_scene(site, storage):
    """orders-0 and search-0 run. reports-0 waits for CPU beside its data, and logs-0 for room."""

    async def running():
        return sum(map(is_ready, await site.api.items("Pod", "default"))) == 2

    async def refused():
        found = await outcomes(site.api)
        return all(name in found and found[name].refusal for name in ("logs-0", "reports-0"))

    await site.api.create(objects.storage_class("hdd"))
    for name, size in NODES.items():
        await storage.add_node(name, objects.node(name, cpu="4"), HDD=size)
    for claim, (size, nodes) in VOLUMES.items():
        await storage.add_volume(claim, size, nodes)
    await site.api.create(objects.claim("data-logs-0", "200Gi"))
    await start_workload(site.api, "orders", cpu="2")
    await start_workload(site.api, "search", cpu="3")
    await eventually(running, "two pods to be Ready")
    await start_workload(site.api, "reports", cpu="2")
    await start_workload(site.api, "logs", cpu="1")
    await eventually(refused, "two pods to be refused")


async def test_each_example_begins_as_its_command_s_output_does(site):
    """The manual leaves out the closing notes."""
    examples = transcripts()
    shown_commands = {command.split()[1] for command, _ in examples}
    assert shown_commands >= {"pending", "explain", "capacity", "doctor", "fit", "drain"}
    site.helm("install")
    await site.start_pod()
    async with Provisioner(site.api).running() as storage, Kubelets(site.api).running():
        await set_the_scene(site, storage)
        results = await asyncio.gather(
            *(site.run(*shlex.split(command)[1:]) for command, _ in examples)
        )
    outdated = []
    for (command, shown), result in zip(examples, results, strict=True):
        printed = "".join(f"{line.rstrip()}\n" for line in result.stdout.splitlines())
        if not printed.startswith(f"{shown}\n"):
            outdated.append(f"$ {command}\n{printed}{result.stderr}")
    assert not outdated, "\n".join(["The manual should show:", *outdated])
