"""Our chart's release, its pods, and their containers' processes."""

import contextlib
import os
import re
import signal
from pathlib import Path

from extender.sandbox.api import Rejected
from tests.nodes.harness.commands import attempt, kubectl, run
from tests.nodes.harness.layout import REGISTRY, ROOT
from tests.nodes.harness.registry import BUILD_ENVIRONMENT
from tests.support.waiting import eventually

NAME, NAMESPACE = "placement", "storage-system"
DEPLOYMENT = f"{NAME}-kube-placement-extender"
LEASE = "kube-placement-extender"
PATIENCE = 300
"""Seconds to wait for what has no promised time. A busy machine is several times slower."""


def readme_install_commands():
    section = (ROOT / "README.md").read_text().partition("\n## Install\n")[2]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]


def name_of(pod):
    return pod["metadata"]["name"]


def is_ready(pod):
    conditions = pod["status"].get("conditions", [])
    return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)


def restarts(pod):
    """By container."""
    statuses = pod["status"].get("containerStatuses", [])
    return {each["name"]: each["restartCount"] for each in statuses}


def container_processes(pod, container):
    """The ids of the processes that the container has now, whichever node runs it."""
    # Not from the pod's status, which names a new container only a second after it starts.
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended.
            in_pod = f"/pod{pod['metadata']['uid']}/" in (process / "cgroup").read_text()
            if in_pod and _runs(process, container):
                found.append(int(process.name))
    return found


def _runs(process, container):
    words = (process / "cmdline").read_text().split("\0")
    return "serve" in words if container == "extender" else words[0] == container


def signal_container(pod, container, number=signal.SIGKILL):
    """Returns whether the container was running."""
    processes = container_processes(pod, container)
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)
    return bool(processes)


class Release:
    def __init__(self, api):
        self._api = api

    async def install(self):
        """Builds and pushes the image and installs the chart, with the README's own commands."""
        commands = readme_install_commands().replace("REGISTRY", REGISTRY)
        await run("sh", "-ec", commands, **BUILD_ENVIRONMENT)

    async def upgrade(self, *flags):
        """Returns Helm's finished process, without waiting for the rollout."""
        words = ["upgrade", NAME, "manifests/chart", "-n", NAMESPACE, "--reuse-values", *flags]
        return await attempt("helm", *words, "--history-max=0")

    async def restore(self):
        """Undoes every upgrade. If there was none, no pod changes."""
        await run("helm", "rollback", NAME, "1", "-n", NAMESPACE, "--history-max=0")

    async def kubectl(self, *words, **options):
        return await kubectl("-n", NAMESPACE, *words, **options)

    async def pods(self):
        """Those that are not being deleted."""
        pods = await self._api.items("Pod", NAMESPACE)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    async def pod(self, name):
        return await self._api.get("Pod", name, NAMESPACE)

    async def delete_pod(self, pod):
        await self.kubectl("delete", "pod", name_of(pod), "--grace-period=1")

    async def lease_holder(self):
        """The name of the pod whose kube-scheduler holds the Lease, or an empty string."""
        with contextlib.suppress(Rejected):
            lease = await self._api.get("Lease", LEASE, "kube-system")
            return lease["spec"].get("holderIdentity", "").partition("_")[0]
        return ""

    async def settled(self):
        """Waits for two ready pods of the newest revision. Returns the leader and the standby."""

        async def leader_and_standby():
            path = f"/apis/apps/v1/namespaces/{NAMESPACE}/deployments/{DEPLOYMENT}"
            deployment = await self._api.call("GET", path)
            status = deployment["status"]
            if status.get("observedGeneration") != deployment["metadata"]["generation"]:
                return None
            if (status.get("replicas"), status.get("updatedReplicas")) != (2, 2):
                return None
            holder, pods = await self.lease_holder(), await self.pods()
            if len(pods) != 2 or not all(map(is_ready, pods)) or holder not in map(name_of, pods):
                return None
            return sorted(pods, key=lambda pod: name_of(pod) != holder)

        return await eventually(leader_and_standby, "a ready leader and standby", PATIENCE)
