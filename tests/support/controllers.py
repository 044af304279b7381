"""A cluster with the real workload controllers, where releases are tried and then applied."""

import asyncio
import contextlib
import io
import secrets
import time
from importlib import import_module

import orjson

from extender.advice.inspection import Progress
from extender.cli.inspection import _inspection
from extender.cli.main import build_parser
from extender.sandbox import objects
from extender.sandbox.api import path_of
from extender.sandbox.background import StandIn, unless_gone
from extender.sandbox.outcomes import outcome_of
from extender.sandbox.process import Process
from tests.support.advice import Answer
from tests.support.csi_sidecars import FullCsiDriver
from tests.support.kubectl import NAME, kubectl
from tests.support.kubelet import LONG_AGO
from tests.support.waiting import eventually

CONTROLLERS = (
    "deployment,replicaset,statefulset,daemonset,job,resourcequota,"
    "persistentvolume-binder,ephemeral-volume"
)
WORKLOADS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job")
QUIET = 1.5
"""Seconds without a change, after which a rollout that is not complete counts as stuck."""


class Kubelets(StandIn):
    """A stand-in that reports every bound pod as ready, once its claims are bound."""

    def __init__(self, api):
        super().__init__(api)
        self._listeners["Pod"] = self._on_pod

    def _on_pod(self, change, pod):
        starts = pod["spec"].get("nodeName") and pod["status"]["phase"] == "Pending"
        if starts and change != "DELETED":
            self._spawn(self._start(pod))

    async def _start(self, pod):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO}
        with unless_gone():
            for volume in pod["spec"].get("volumes", ()):
                if use := volume.get("persistentVolumeClaim"):
                    claim = await self._api.get(
                        "PersistentVolumeClaim", use["claimName"], namespace
                    )
                    if not claim["spec"].get("volumeName"):
                        return
            status = {"status": {"phase": "Running", "conditions": [ready]}}
            await self._api.patch("Pod", f"{name}/status", status, namespace)


class Space:
    """A namespace of a test's own."""

    def __init__(self, cluster, name, turns=None):
        """`turns` limits the commands that run at once, which share this process."""
        self._turns = turns or contextlib.nullcontext()
        self.api, self.plane, self.name = cluster.api, cluster.plane, name

    def file(self, documents):
        file = self.plane.folder / f"release-{secrets.token_hex(4)}.json"
        unplaced = (objects.merged(each, {"metadata": {"namespace": None}}) for each in documents)
        file.write_bytes(b"\n".join(map(orjson.dumps, unplaced)))
        return file

    async def ask(self, *words, kubeconfig=None):
        """Runs a command in this process, which saves starting Python."""
        common = [
            "-o",
            "json",
            "-n",
            self.name,
            "--kubeconfig",
            kubeconfig or self.plane.kubeconfig,
        ]
        arguments = build_parser().parse_args(list(map(str, [*words, *common])))
        async with self._turns, _inspection(arguments, Progress()) as inspection:
            show = await import_module(arguments.module).run(arguments, inspection)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                show()
            except SystemExit as stop:
                return Answer(printed.getvalue(), stop.code)
        return Answer(printed.getvalue(), 0)

    async def fit(self, *documents, kubeconfig=None):
        return await self.ask("fit", "-f", self.file(documents), kubeconfig=kubeconfig)

    async def pending(self):
        pods = (await self.ask("pending")).json["pods"]
        return {each["pod"].partition("/")[2]: each for each in pods}

    async def kubectl_apply(self, *documents):
        words = ("apply", "-n", self.name, "-f", self.file(documents))
        await asyncio.to_thread(kubectl, self.plane, *words, strict=False)

    async def apply(self, *documents, version="1", expected=0):
        """Returns the nodes of the pods with that image tag which run once things are at rest."""
        await self.kubectl_apply(*documents)

        async def noticed():
            for each in (each for each in documents if each["kind"] in WORKLOADS):
                raw = await self.api.get(each["kind"], each["metadata"]["name"], self.name)
                observed = raw["status"].get("observedGeneration", raw["metadata"]["generation"])
                if observed != raw["metadata"]["generation"]:
                    return False
            return True

        await eventually(noticed, "the controllers to act on the release")
        return await self.at_rest(version, expected)

    async def at_rest(self, version="1", expected=0):
        """A busy machine gets longer to reach the expected count."""
        seen, since = None, 0

        async def resting():
            nonlocal seen, since
            pods = await self.api.items("Pod", self.name)
            now = {(p["metadata"]["uid"], outcome_of(p).node, p["status"]["phase"]) for p in pods}
            if now != seen or not all(map(_is_decided, pods)):
                seen, since = now, time.monotonic()
            running = {
                pod["metadata"]["name"]: pod["spec"]["nodeName"]
                for pod in pods
                if pod["status"]["phase"] == "Running"
                and pod["spec"]["containers"][0]["image"].endswith(f":{version}")
            }
            quiet = QUIET if len(running) >= expected else 10 * QUIET
            if time.monotonic() - since > quiet:
                return [running]
            return await asyncio.sleep(0.3)

        return (await eventually(resting, f"the pods in {self.name} to be at rest", 90))[0]

    async def refusals(self):
        """A Job's deleted pod stays for a while, with its last refusal, but waits no more."""
        pods = await self.api.items("Pod", self.name)
        pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return {p["metadata"]["name"]: why for p in pods if (why := outcome_of(p).refusal)}

    async def causes_and_refusals(self):
        """What pending says and what kube-scheduler says, of the same moment."""

        async def unchanged_meanwhile():
            before, causes = await self.refusals(), await self.pending()
            pods = await self.api.items("Pod", self.name)
            settled = all(map(_is_decided, pods)) and before == await self.refusals()
            return (causes, before) if settled else None

        return await eventually(unchanged_meanwhile, "kube-scheduler's refusals to settle", 120)

    async def quotas_counted(self):
        async def counted():
            quotas = await self.api.items("ResourceQuota", self.name)
            return all(each.get("status", {}).get("used") for each in quotas)

        await eventually(counted, "the quotas to be counted")

    async def freeze(self):
        """What runs stays, as a neighbour. Nothing more is created, and nothing waits."""
        await self.delete_all(*WORKLOADS)
        for pod in await self.api.items("Pod", self.name):
            name = pod["metadata"]["name"]
            with unless_gone():
                await self.api.patch("Pod", name, {"metadata": {"finalizers": None}}, self.name)
                if not outcome_of(pod).node:
                    await self.api.delete("Pod", name, self.name)

    async def delete_all(self, *kinds):
        for kind in kinds:
            path = path_of(kind, "", self.name)
            await self.api.call(
                "DELETE", path, propagationPolicy="Background", gracePeriodSeconds="0"
            )


def _is_decided(pod):
    outcome = outcome_of(pod)
    return outcome.node or (outcome.refusal and " yet" not in outcome.refusal)


class Site:
    def __init__(self, cluster, csi):
        self.cluster, self.api, self.csi = cluster, cluster.api, csi
        self.spaces = []
        self._turns = asyncio.Semaphore(2)

    async def namespace(self, **labels):
        name = f"release-{secrets.token_hex(4)}"
        await self.api.create(objects.new("Namespace", name, metadata={"labels": labels}))
        self.spaces.append(Space(self.cluster, name, self._turns))
        return self.spaces[-1]


@contextlib.asynccontextmanager
async def _installation_set_aside(cluster):
    """The controllers would start the extender's own Deployment, which other tests expect idle."""
    api = cluster.api
    before = await api.get("Deployment", NAME, NAME)
    await api.patch("Deployment", NAME, {"spec": {"replicas": 0}}, NAME)
    try:
        yield
    finally:
        await Space(cluster, NAME).delete_all("ReplicaSet", "Event")
        await api.patch("Deployment", f"{NAME}/status", {"status": None}, NAME)
        await api.patch(
            "Deployment", NAME, {"spec": {"replicas": before["spec"]["replicas"]}}, NAME
        )


@contextlib.asynccontextmanager
async def operated(cluster):
    async with _installation_set_aside(cluster), _with_controllers(cluster) as site:
        yield site


@contextlib.asynccontextmanager
async def _with_controllers(cluster):
    plane = cluster.plane
    program = plane.programs / "kube-controller-manager"
    flags = [f"--kubeconfig={plane.kubeconfig}", f"--controllers={CONTROLLERS}", "--secure-port=0"]
    manager = Process(program.name, [program, *flags, "--leader-elect=false"], plane.folder)
    plane.processes.append(manager)
    manager.start()
    async with FullCsiDriver(cluster.api, 0.1).running() as csi, Kubelets(cluster.api).running():
        site = Site(cluster, csi)
        try:
            await csi.install()
            await cluster.start("--startup-quiet=0")
            space = await site.namespace()
            await space.kubectl_apply(
                objects.new("ResourceQuota", "q", spec={"hard": {"pods": "1"}})
            )
            await space.quotas_counted()  # The controllers have started.
            yield site
        finally:
            manager.kill()
            for space in site.spaces:
                await space.freeze()
                await space.delete_all(
                    "Pod", "PersistentVolumeClaim", "ResourceQuota", "ControllerRevision", "Event"
                )
