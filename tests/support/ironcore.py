"""IronCore's objects, and a stand-in for its pool agents."""

import asyncio
import contextlib
from collections import Counter

from extender.sandbox.objects import new

KINDS = ["Machine", "MachinePool"]


def _quantities(slots):
    return {f"class/machine.{name}": str(count) for name, count in slots.items()}


def pool(name, ready="True", capacity=None, labels=None, taints=(), **allocatable):
    status = {"allocatable": _quantities(allocatable), "capacity": _quantities(capacity or {})}
    if ready:
        status["conditions"] = [{"type": "Ready", "status": ready}]
    metadata, spec = {"labels": labels or {}}, {"taints": list(taints)}
    return new("MachinePool", name, metadata=metadata, spec=spec, status=status)


def machine(name, machine_class="x", on=None, **spec):
    spec["machineClassRef"] = {"name": machine_class}
    return new("Machine", name, spec=spec | ({"machinePoolRef": {"name": on}} if on else {}))


def pool_of(raw):
    return raw["spec"].get("machinePoolRef", {}).get("name")


class StandInAgents:
    """Each pool publishes its capacity late, and then allocatable late after every change."""

    def __init__(self, api, capacity, lag=0.3):
        self._api, self._capacity, self._lag = api, capacity, lag
        self._bound = {}
        self.faults = []
        """Every overfill, and every machine that moved."""

    @contextlib.asynccontextmanager
    async def running(self):
        await self._api.create(*map(pool, self._capacity))
        tasks = [asyncio.create_task(each) for each in (self._watch(), self._publish())]
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(end, asyncio.CancelledError) for end in ends), ends

    async def _watch(self):
        async for change, raw in self._api.watch("Machine"):
            uid, name = raw["metadata"]["uid"], pool_of(raw)
            if change == "DELETED":
                self._bound.pop(uid, None)
            elif name and self._bound.setdefault(uid, name) != name:
                self.faults.append(f"{raw['metadata']['name']} moved to {name}")
            elif name and Counter(self._bound.values())[name] > self._capacity[name]:
                self.faults.append(f"{name} is overfilled")

    async def _publish(self):
        while True:
            counts = Counter(self._bound.values())
            await asyncio.sleep(self._lag)
            for name, total in self._capacity.items():
                status = pool(name, capacity={"x": total}, x=max(total - counts[name], 0))["status"]
                await self._api.patch("MachinePool", f"{name}/status", {"status": status})
