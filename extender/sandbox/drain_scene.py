"""The demo's last scene: the real `extender drain` empties a node."""

import asyncio
import subprocess
import sys
from pathlib import Path

from extender.sandbox import objects
from extender.sandbox.api import Api, Json
from extender.sandbox.kubelets import Kubelets
from extender.sandbox.migrations import Migrator
from extender.sandbox.objects import GIB
from extender.sandbox.outcomes import placed
from extender.sandbox.process import SandboxError
from extender.sandbox.provisioner import Provisioner

COMMAND = ("drain", "node-d", "--execute")
LAYOUT = "node-d joins, with a pod that must stay in node-b's zone and a volume that has no pod"


async def play(api: Api, storage: Provisioner, kubeconfig: Path) -> list[str]:
    """Returns the command's steps, and what came of them. Raises SandboxError if that is wrong."""
    await storage.add_node("node-d", objects.zoned_node("node-d", "west"), HDD=100 * GIB)
    await storage.add_volume("orders", 30 * GIB, ["node-d"])
    await storage.add_volume("archive", 60 * GIB, ["node-d"])
    pod = objects.pod("orders", "orders", nodeSelector={"topology.kubernetes.io/zone": "west"})
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "orders", "uid": "stand-in"}
    pod["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
    async with Kubelets(api).running(), Migrator(api, storage).running():
        await api.create(pod)
        await placed(api, "orders")
        controller = asyncio.create_task(_make_again(api, pod))
        try:
            lines = await _extender(*COMMAND, f"--kubeconfig={kubeconfig}", "--timeout=60")
        finally:
            controller.cancel()
    node, left = await placed(api, "orders"), storage.pools["node-d"]["HDD"].volumes
    result = f"orders runs on {node}, and node-d holds {len(left)} volumes"
    if node != "node-b" or left:
        raise SandboxError(f"the drain went wrong: {result}")
    return [*(line for line in lines if line.startswith("Step ")), result]


async def _make_again(api: Api, pod: Json) -> None:
    """As its StatefulSet would: the demo runs no controller manager."""
    async for change, _ in api.watch(
        "Pod", fieldSelector=f"metadata.name={pod['metadata']['name']}"
    ):
        if change == "DELETED":
            await api.create(pod)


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
