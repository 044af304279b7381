"""IronCore's objects, and a stand-in for its pool agents."""

import asyncio
import contextlib
from collections import Counter
from fractions import Fraction

from extender.sandbox.objects import new

KINDS = ["Machine", "MachinePool"]


def _quantities(slots):
    return {f"class/machine.{name}": str(count) for name, count in slots.items()}


def pool(name, ready="True", capacity=None, labels=None, taints=(), state=None, **allocatable):
    status = {"allocatable": _quantities(allocatable), "capacity": _quantities(capacity or {})}
    if state:
        status["state"] = state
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
    """Each pool publishes its capacity late, and then allocatable late after every change.

    As libvirt-provider does, it gives each class what the whole host could take of that class.
    """

    def __init__(self, api, capacity, lag=0.3, conditions=True):
        """`capacity` is by pool and class. Without `conditions` it is an agent up to v0.4.3."""
        self._api, self._capacity, self._lag = api, capacity, lag
        self._readiness = {"ready": "True" if conditions else None, "state": "Ready"}
        self._bound = {}
        self.faults = []
        """Every overfill, and every machine that moved."""

    @contextlib.asynccontextmanager
    async def running(self):
        await self._api.create(*(pool(name, **self._readiness) for name in self._capacity))
        tasks = [asyncio.create_task(each) for each in (self._watch(), self._publish())]
        try:
            yield self
        finally:
            for task in tasks:
                task.cancel()
            ends = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(end, asyncio.CancelledError) for end in ends), ends

    def used(self, name):
        """The share of its host."""
        classes = (each for on, each in self._bound.values() if on == name)
        return sum(Fraction(1, self._capacity[name][each]) for each in classes)

    async def _watch(self):
        async for change, raw in self._api.watch("Machine"):
            uid, name = raw["metadata"]["uid"], pool_of(raw)
            place = name, raw["spec"]["machineClassRef"]["name"]
            if change == "DELETED":
                self._bound.pop(uid, None)
            elif name and self._bound.setdefault(uid, place) != place:
                self.faults.append(f"{raw['metadata']['name']} moved to {name}")
            elif name and self.used(name) > 1:
                self.faults.append(f"{name} is overfilled")

    async def _publish(self):
        while True:
            counts = Counter(self._bound.values())
            await asyncio.sleep(self._lag)
            for name, totals in self._capacity.items():
                left = {each: max(total - counts[name, each], 0) for each, total in totals.items()}
                status = pool(name, capacity=totals, **self._readiness, **left)["status"]
                await self._api.patch("MachinePool", f"{name}/status", {"status": status})
