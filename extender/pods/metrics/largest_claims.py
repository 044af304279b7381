"""The largest claim that fits in each StorageClass, found by putting sizes to the volume rules.

So it allows for all that filter does: replicas, headroom, volume slots, whole disks, and each
driver's rounding and limits.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from extender.engine.decision import Decision
from extender.engine.nodes import some
from extender.engine.plugins import PluginResult
from extender.engine.rules import Blocked
from extender.kube.fields import Fields
from extender.pods.cluster.claims import read_claim
from extender.pods.cluster.deferred import BUSY
from extender.pods.cluster.pod import Pod, read_pod
from extender.pods.metrics import gauges
from extender.pods.metrics.gauges import Readings
from extender.pods.metrics.pacer import Pacer
from extender.pods.volumes.demand import Demand
from extender.pods.volumes.plugin import VolumePlugin

MIB = 2**20
ANY_SIZE = 2**30
"""In MiB. A class that takes a claim of 1Pi is taken to have no limit."""

_NO_REAL_OBJECT = {"name": "(probe)", "namespace": "(probe)", "uid": "(probe)"}
_CLAIM = read_claim(Fields({"metadata": _NO_REAL_OBJECT}))


class _Probe(NamedTuple):
    pod: Pod
    """It tolerates every taint, since the nodes with storage are often set apart by one."""
    closed: list[str]
    """The nodes that are cordoned or NotReady."""


class LargestClaims:
    def __init__(self, volumes: VolumePlugin) -> None:
        self._volumes = volumes
        self._storage = volumes.storage
        self._context = volumes.storage.context
        self._last: dict[str, int] = {}
        """In MiB, by StorageClass."""

    async def read(self, pacer: Pacer) -> Readings:
        names = (name for name, _ in self._storage.classes.items())
        served = list(filter(self._volumes.planner.driver_of_class, names))
        probe = await self._probe(pacer)
        self._last = {name: await self._search(name, probe, pacer) for name in served}
        return {
            gauges.LARGEST_CLAIM: {
                (name,): math.inf if mib == ANY_SIZE else mib * MIB
                for name, mib in self._last.items()
            }
        }

    async def _probe(self, pacer: Pacer) -> _Probe:
        closed, taints = [], set[tuple[str, str]]()
        async for batch in pacer.batches(list(self._context.nodes.items())):
            for name, node in batch:
                if node.cordoned or not node.ready:
                    closed.append(name)
                else:
                    taints.update((taint.key, taint.effect) for taint in node.taints)
        # Each is spelt out, since a driver's controller may not know the wildcard.
        tolerations = [{"key": k, "effect": e, "operator": "Exists"} for k, e in sorted(taints)]
        pod = read_pod(Fields({"metadata": _NO_REAL_OBJECT, "spec": {"tolerations": tolerations}}))
        return _Probe(pod, closed)

    async def _search(self, name: str, probe: _Probe, pacer: Pacer) -> int:
        """A bisection, unless two tries confirm the last answer."""
        fits, too_large = 0, ANY_SIZE + 1
        guesses = [last + 1, last] if (last := self._last.get(name)) else []
        while too_large - fits > 1:
            await pacer.rest_if_due()
            guesses = [each for each in guesses if fits < each < too_large]
            size = guesses.pop() if guesses else (fits + too_large) // 2
            try:
                passes = self._passes(name, size * MIB, probe)
            except Blocked as blocked:
                if blocked.refusal.rule == BUSY.name and self._context.deferred.runner:
                    await pacer.wait_for(self._context.deferred.runner)
                    continue
                passes = False
            fits, too_large = (size, too_large) if passes else (fits, size)
        return fits

    def _passes(self, name: str, size: int, probe: _Probe) -> bool:
        """Whether some node has no final refusal. Raises Blocked."""
        storage, result = self._storage, PluginResult()
        storage_class = storage.classes.get(name)
        driver = self._volumes.planner.driver_of_class(name)
        if not storage_class or not driver:
            return False
        nodes = self._context.model.nodes.exists.values & ~storage.index.only(probe.closed)
        if storage_class.topology:
            nodes &= storage.within(storage_class.topology)
        claim = replace(_CLAIM, storage_class=name, size=size)
        demand = Demand([claim], new=[driver.plan(claim, storage_class)], drivers={driver})
        self._volumes.apply_rules(probe.pod, demand, result, nodes)
        return some(Decision(nodes, [result]).possible)
