"""Pods for our scheduler to place."""

import asyncio
import contextlib
import itertools
import time

from extender.sandbox import objects
from tests.nodes.harness.registry import SHELL_IMAGE
from tests.nodes.harness.release import PATIENCE, is_ready
from tests.support.waiting import eventually

PHANTOM = "phantom"
"""A Node with no kubelet, so that the pods bound to it cost nothing."""


def shell_pod(name, claim, **spec):
    """A pod that stays running, with its claim mounted at /data."""
    container = {
        "name": "main",
        "image": SHELL_IMAGE,
        "command": ["sleep", "infinity"],
        "volumeMounts": [{"name": "v0", "mountPath": "/data"}],
    }
    return objects.pod(name, claim, containers=[container], terminationGracePeriodSeconds=1, **spec)


async def node_once_running(api, name):
    async def node():
        pod = await api.get("Pod", name)
        return is_ready(pod) and pod["spec"]["nodeName"]

    return await eventually(node, f"pod {name} to run", PATIENCE)


class Heartbeat:
    """Creates a pod every half second, and notes how long each waits for its node."""

    INTERVAL = 0.5

    def __init__(self, api):
        self._api = api
        self._created = {}
        self._bound = {}
        """Both are times, by the pod's name."""

    @contextlib.asynccontextmanager
    async def beating(self):
        taint = {"key": PHANTOM, "effect": "NoSchedule"}
        await self._api.create(objects.merged(objects.node(PHANTOM), {"spec": {"taints": [taint]}}))
        tasks = [asyncio.create_task(each) for each in (self._watch(), self._create_pods())]
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await task
            await self._api.delete("Pod")
            await self._api.delete("Node", PHANTOM)

    async def placing(self, timeout=PATIENCE):
        """Waits until a pod that is created from now on is placed, and every earlier one too."""
        earlier = len(self._created)

        def caught_up():
            names = list(self._created)[: earlier + 1]
            return len(names) > earlier and all(name in self._bound for name in names)

        await eventually(caught_up, "pods to be placed", timeout)

    def longest_wait(self):
        """In seconds, counting the pods that still wait."""
        now = time.monotonic()
        return max(self._bound.get(name, now) - at for name, at in self._created.items())

    async def _create_pods(self):
        spec = {
            "nodeSelector": {"kubernetes.io/hostname": PHANTOM},
            "tolerations": [{"operator": "Exists"}],
        }
        for number in itertools.count():
            name = f"heartbeat-{number}"
            self._created[name] = time.monotonic()
            await self._api.create(objects.pod(name, **spec))
            await asyncio.sleep(self.INTERVAL)

    async def _watch(self):
        async for _, pod in self._api.watch("Pod", fieldSelector=f"spec.nodeName={PHANTOM}"):
            self._bound.setdefault(pod["metadata"]["name"], time.monotonic())
