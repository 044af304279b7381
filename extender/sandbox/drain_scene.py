"""The demo's last scene: the real `extender drain` empties a node."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from extender.sandbox import objects
from extender.sandbox.api import Api
from extender.sandbox.demo_controllers import SnapshotController, StatefulPods
from extender.sandbox.kubelets import Kubelets
from extender.sandbox.migrations import Migrator
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from extender.sandbox.process import SandboxError
from extender.sandbox.provisioner import Provisioner

COMMAND = ("drain", "node-d", "--execute")
LAYOUT = "node-d joins, with a pod that must stay in node-b's zone and a volume that has no pod"


@contextlib.asynccontextmanager
async def stand_ins(api: Api, storage: Provisioner) -> AsyncIterator[StatefulPods]:
    """All that a drain waits for: pods stop and return, and volumes detach and migrate."""
    async with (
        Kubelets(api).running(),
        Migrator(api, storage).running(),
        SnapshotController(api, storage).running(),
        StatefulPods(api).running() as workloads,
    ):
        yield workloads


async def play(
    api: Api, storage: Provisioner, workloads: StatefulPods, kubeconfig: Path
) -> list[str]:
    """Returns the command's steps, and what came of them. Raises SandboxError if that is wrong."""
    await storage.add_node("node-d", objects.zoned_node("node-d", "west"), HDD=100 * GIB)
    await storage.add_volume("orders", 30 * GIB, ["node-d"])
    await storage.add_volume("archive", 60 * GIB, ["node-d"])
    west = {"topology.kubernetes.io/zone": "west"}
    await workloads.add(objects.pod("orders", "orders", nodeSelector=west))
    await placed(api, "orders")
    lines = await _extender(*COMMAND, f"--kubeconfig={kubeconfig}", "--timeout=60")
    node, left = await placed(api, "orders"), storage.pools["node-d"]["HDD"].volumes
    result = f"orders runs on {node}, and node-d holds {len(left)} volumes"
    if node != "node-b" or left:
        raise SandboxError(f"the drain went wrong: {result}")
    return [*(line for line in lines if line.startswith("Step ")), result]


async def add_node_to_retire(api: Api, storage: Provisioner, workloads: StatefulPods) -> str:
    """One that nothing keeps the reader from draining. Returns the invitation to do so."""
    await storage.add_node("node-e", objects.zoned_node("node-e", "east"), HDD=100 * GIB)
    await storage.add_volume("billing", 20 * GIB, ["node-e"])
    await workloads.add(objects.pod("billing", "billing"))
    await placed(api, "billing")
    return "node-e joins, with the pod billing and its volume. Retire it: extender drain node-e"


async def _extender(*words: str) -> list[str]:
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "extender", *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        said = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise SandboxError(f"the drain failed: {said}")
    return said.splitlines()
