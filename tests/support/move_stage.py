"""A cluster with the real workload controllers, on which commands move pods and are killed."""

import asyncio
import contextlib
import io
import re
from dataclasses import dataclass
from importlib import import_module

import orjson
import pytest

from extender.advice.inspection import Progress
from extender.cli.inspection import _inspection
from extender.cli.main import build_parser
from extender.errors import CommandError
from extender.kube.client import KubeClient
from extender.moves import lock
from extender.pods.volumes.move_records import MOVES
from extender.sandbox import objects
from extender.sandbox.background import unless_gone
from extender.sandbox.kubelets import Kubelets, is_ready
from extender.sandbox.migrations import Evictor, Migrator, replica_nodes
from extender.sandbox.objects import GIB
from extender.sandbox.process import Process
from tests.support.waiting import eventually


class Killed(BaseException):
    """Nothing in the command handles it, so the command ends as if by SIGKILL."""


async def in_process(plane, *words):
    """Runs a command where it can be stopped at an exact write, and returns its JSON."""
    flags = ["--timeout=60", f"--kubeconfig={plane.kubeconfig}", "-o", "json"]
    arguments = build_parser().parse_args([words[0], *flags, *words[1:]])
    async with _inspection(arguments, Progress()) as inspection:
        show = await import_module(arguments.module).run(arguments, inspection)
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        show()
    return orjson.loads(printed.getvalue())


@dataclass
class Stage:
    cluster: object
    migrator: Migrator
    most_down: dict
    """By workload: how many of the members that had been Ready were down at once."""

    @property
    def api(self):
        return self.cluster.api

    async def members(self, name, homes, gib=(10,), **options):
        """A StatefulSet with a budget of one, and its volumes on these nodes."""
        claims = [objects.claim(f"v{at}", size * GIB) for at, size in enumerate(gib)]
        for ordinal, nodes in enumerate(homes):
            for at, size in enumerate(gib):
                await self.cluster.storage.add_volume(f"v{at}-{name}-{ordinal}", size * GIB, nodes)
        await self.api.create(
            objects.stateful_set(name, len(homes), claims, **options),
            objects.budget(name, maxUnavailable=1),
        )

    async def settled(self):
        """Each pod's node, once every StatefulSet is whole."""

        async def whole():
            wanted = sum(each["spec"]["replicas"] for each in await self.api.items("StatefulSet"))
            pods = [p for p in await self.api.items("Pod") if p["metadata"].get("ownerReferences")]
            nodes = {p["metadata"]["name"]: p["spec"]["nodeName"] for p in pods if is_ready(p)}
            return len(nodes) == wanted and nodes

        return await eventually(whole, "every member to be Ready")

    async def homes(self):
        volumes = await self.api.items("LocalVolume")
        return {v["metadata"]["name"].removeprefix("volume-"): replica_nodes(v) for v in volumes}

    async def records(self):
        volumes = await self.api.items("PersistentVolume")
        return [
            v["metadata"]["name"] for v in volumes if MOVES in v["metadata"].get("annotations", {})
        ]

    async def command(self, *words):
        return await in_process(self.cluster.plane, *words)

    @contextlib.asynccontextmanager
    async def after_each_write(self, act):
        """Calls `act` with the method, path and body. After a Killed, that command does no more."""
        real, dead = KubeClient._call, []

        async def call(client, method, path, **options):
            if client in dead:
                raise Killed
            reply = await real(client, method, path, **options)
            body = re.sub(r"'resourceVersion': '\d+'", "", str(options.get("body")))
            if method != "GET" and not re.search(r"\['All|=All|/leases", body + path):
                try:
                    await act(method, path, body)
                except Killed:
                    dead.append(client)
                    raise
            return reply

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(KubeClient, "_call", call)
            try:
                yield
            finally:
                await self.expire_lease()

    async def expire_lease(self):
        """Saves waiting for that of a killed command."""
        with unless_gone():
            patch = {"spec": {"holderIdentity": None}}
            await self.api.patch("Lease", lock.NAME, patch, lock.NAMESPACE)

    async def killed_after(self, write, *words):
        """Runs the command until a write whose "METHOD path body" matches."""

        async def kill(*parts):
            if re.search(write, " ".join(parts)):
                raise Killed

        async with self.after_each_write(kill):
            with pytest.raises(Killed):
                await self.command(*words, "--execute")

    async def killed_at_every_write(self, *words, victims="command"):
        """Kills the victims after each write that is new, and runs the command until it finishes.

        The extender is always killed at the writes that stop a pod, move data or give it up.
        Returns the writes."""
        seen = []

        async def kill(*write):
            if write not in seen:
                seen.append(write)
                if "extender" in victims or write[0] != "PATCH":
                    await self.cluster.restart_extender()
                if "command" in victims:
                    raise Killed

        async with self.after_each_write(kill):
            while True:
                with contextlib.suppress(Killed):
                    assert (await self.command(*words, "--execute"))["executed"]
                    return seen
                await self.expire_lease()

    async def stops_with(self, cause, *words):
        """On a busy machine an earlier wait can run out first, and the next run goes on from it."""

        async def stops():
            with pytest.raises(CommandError) as stop:
                await self.command(*words, "--execute", "--timeout=1")
            assert re.search(f"{cause}|stopped after", str(stop.value))
            return re.search(cause, str(stop.value))

        await eventually(stops, f"the command to stop with {cause}")

    async def add_nodes(self, **nodes):
        for name, (gib, cpu) in nodes.items():
            await self.cluster.storage.add_node(name, objects.node(name, cpu), HDD=gib * GIB)

    async def set_ready(self, kind, name, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        await self.api.patch(kind, f"{name}/status", {"status": {"conditions": conditions}})

    async def assert_nothing_was_harmed(self):
        assert (self.migrator.lost, self.cluster.storage.overfills) == ([], [])
        assert max(self.most_down.values()) <= 1
        assert await self.records() == []
        assert [len(m["spec"]["targetNodesSuggested"]) for m in self.migrator.seen] == [1] * len(
            self.migrator.seen
        )
        assert "migrateStarted" not in str(
            [v["metadata"].get("annotations") for v in await self.api.items("LocalVolume")]
        )


@contextlib.asynccontextmanager
async def staged(cluster):
    api, plane, most_down = cluster.api, cluster.plane, {}
    program = plane.programs / "kube-controller-manager"
    flags = [f"--kubeconfig={plane.kubeconfig}", "--secure-port=0", "--leader-elect=false"]
    controllers = "--controllers=statefulset,disruption,pvc-protection"
    manager = Process(program.name, [program, *flags, controllers], plane.folder)
    plane.processes.append(manager)
    manager.start()
    await cluster.start("--startup-quiet=0")

    async def count_members():
        up = {}
        async for change, pod in api.watch("Pod"):
            app, name = pod["metadata"].get("labels", {}).get("app"), pod["metadata"]["name"]
            ready = change != "DELETED" and is_ready(pod)
            if app and (ready or name in up.get(app, {})):
                up.setdefault(app, {})[name] = ready
                most_down[app] = max(most_down.get(app, 0), [*up[app].values()].count(False))

    async def restore_budgets():
        """These pods stop at once, so the disruption controller can miss that one has gone.

        It then takes the successor for the evicted pod, and allows no eviction for two minutes.
        """
        async for change, pod in api.watch("Pod"):
            if change == "ADDED" and (app := pod["metadata"].get("labels", {}).get("app")):
                status = {"disruptedPods": {pod["metadata"]["name"]: None}}
                with unless_gone():
                    await api.patch("PodDisruptionBudget", f"{app}/status", {"status": status})

    watchers = [asyncio.create_task(each()) for each in (count_members, restore_budgets)]
    try:
        async with (
            Kubelets(api).running(),
            Evictor(api).running(),
            Migrator(api, cluster.storage).running() as migrator,
        ):
            yield Stage(cluster, migrator, most_down)
        assert [each.exception() for each in watchers if each.done()] == []
    finally:
        for each in watchers:
            each.cancel()
        manager.kill()
        for claim in await api.items("PersistentVolumeClaim"):  # Or they would outlast the test.
            with unless_gone():
                patch = {"metadata": {"finalizers": None}}
                await api.patch("PersistentVolumeClaim", claim["metadata"]["name"], patch)
