"""`extender demo`."""

import asyncio
import contextlib
import shlex
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from extender.advice.installations import DEMO_MARKER
from extender.errors import CommandError
from extender.sandbox import crds, drain_scene, scenes
from extender.sandbox.api import Api
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.objects import MIGRATE_STATE
from extender.sandbox.process import SandboxError
from extender.sandbox.programs import find_programs
from extender.sandbox.provisioner import Provisioner

console = Console(markup=False, highlight=False)
if not console.is_terminal:
    console.width = 100


def say(text: str) -> None:
    console.print(text, soft_wrap=True)


def demo(programs: Path | None, *, keep: bool) -> None:
    try:
        wrong = asyncio.run(_run(programs, keep))
    except (SandboxError, aiohttp.ClientError) as error:
        raise CommandError(str(error)) from error
    except asyncio.CancelledError:
        say("Stopped and cleaned up.")
        raise KeyboardInterrupt from None
    if wrong:
        raise CommandError(f"these pods went wrong: {', '.join(wrong)}")


async def _run(programs: Path | None, keep: bool) -> list[str]:
    main = asyncio.current_task()
    assert main
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # make passes Ctrl-C on, and a second cancellation would cut the clean-up short.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: main.cancelling() or main.cancel()
        )
    programs = await find_programs(programs, say)
    with (
        tempfile.TemporaryDirectory(prefix="extender-demo-") as folder,
        ControlPlane(programs, Path(folder)) as plane,
    ):
        say("Starting etcd, kube-apiserver, kube-scheduler and the extender on loopback")
        await plane.start()
        async with plane.api() as api:
            await crds.install(api)
            extender = await plane.start_extender()
            plane.start_scheduler(extender.url)
            async with Provisioner(api).running() as storage:
                say(f"Stand-in HwameiStor: {scenes.LAYOUT}")
                say("Zones: node-a and node-c share one, and node-b has its own")
                rows = await _play(plane, scenes.play(api, storage))
                console.print("", _table(rows), "")
                async with drain_scene.stand_ins(api, storage) as workloads:
                    if all(row.right for row in rows):
                        say(f"{drain_scene.LAYOUT}\n$ extender {shlex.join(drain_scene.COMMAND)}")
                        lines = await drain_scene.play(api, storage, workloads, plane.kubeconfig)
                        say("\n".join([*lines, ""]))
                    if keep:
                        await _ready_for_doctor(api)
                        say("The migration of volume-moving ends, so the pod moving starts")
                        say(await drain_scene.add_node_to_retire(api, storage, workloads))
                        await _stay(plane, f"{extender.probe_url}/metrics")
    say("Cleaned up.")
    return [row.pod for row in rows if not row.right]


async def _play(plane: ControlPlane, scene: AsyncIterator[scenes.Row]) -> list[scenes.Row]:
    """Fails at once, and with its log, if one of the processes ends."""

    async def collect() -> list[scenes.Row]:
        return [row async for row in scene]

    playing = asyncio.create_task(collect())
    try:
        while not playing.done():
            await asyncio.wait([playing], timeout=0.2)
            for process in plane.processes:
                process.check()
        return playing.result()
    finally:
        playing.cancel()


def _table(rows: list[scenes.Row]) -> Table:
    table = Table(
        "Pod",
        "Its claim or policy",
        "The API server says",
        "",
        box=box.SIMPLE_HEAD,
        show_edge=False,
    )
    for row in rows:
        verdict = Text("ok", "green") if row.right else Text("WRONG", "bold red")
        table.add_row(row.pod, row.situation, row.result, verdict)
    return table


async def _ready_for_doctor(api: Api) -> None:
    """Marks the cluster as a demo, and ends the migration that a scene only pretended."""
    namespace, _, name = DEMO_MARKER.partition("/")
    await api.call(
        "POST", f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"name": name}}
    )
    for volume in await api.items("LocalVolume"):
        if MIGRATE_STATE in volume["metadata"].get("annotations", {}):
            unmarked = {"metadata": {"annotations": {MIGRATE_STATE: None}}}
            await api.patch("LocalVolume", volume["metadata"]["name"], unmarked)


async def _stay(plane: ControlPlane, metrics_url: str) -> None:
    kubectl = plane.programs / "kubectl"
    say(f"Prometheus can scrape {metrics_url}")
    say(f"Running until Ctrl-C. Logs are in {plane.folder}. In another terminal:\n")
    say(f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}")
    say(f"  {shlex.quote(str(kubectl)) if kubectl.exists() else 'kubectl'} get pods -o wide\n")
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
