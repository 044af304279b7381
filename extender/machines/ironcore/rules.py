"""Which pools can take a machine."""

from collections.abc import Callable

import numpy as np
from cachetools import LRUCache

from extender.engine.decision import Decision
from extender.engine.nodes import Mask
from extender.engine.plugins import NodeFilter, Plugin, PluginResult, Refusal
from extender.engine.verdicts import Advice, Verdict, verdicts_of
from extender.machines.ironcore.fleet import ANY_POOL, Fleet
from extender.machines.ironcore.records import Machine, Pool
from extender.machines.ironcore.slots import Slots

ADVICE: Advice = {
    "unreadable": ("the pool to be mended", "correct the field that is named"),
    "deleting": ("another pool", "add one"),
    "ready": ("a Ready pool", "check the pool's agent"),
    "taint": ("a pool whose taints it tolerates", "add a toleration, or remove the taint"),
    "selector": ("a pool with those labels", "label a pool, or change machinePoolSelector"),
    "class": ("a pool that offers its class", "check the class's name, and the pool's agent"),
    "capacity": ("a free slot", "delete a machine that takes it, or add capacity"),
    "kept": ("the older machine to be placed", "make room for that one, or delete it"),
}


class Suitability(Plugin[Machine]):
    """The rules that do not depend on other machines. Like machines share one answer."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._known: LRUCache[object, tuple[list[NodeFilter], Mask]] = LRUCache(1024)
        fleet.pools.subscribe(lambda *_: self._known.clear())

    def assess(self, machine: Machine, offered: Mask) -> PluginResult:
        result = PluginResult()
        result.filters += self._cached(machine)[0]
        result.depends_on.add(ANY_POOL)
        return result

    def pools_for(self, machine: Machine) -> Mask:
        return self._cached(machine)[1]

    def _cached(self, machine: Machine) -> tuple[list[NodeFilter], Mask]:
        pools = self._fleet.candidates.mask()
        key = machine.kind, len(pools)
        if key not in self._known:
            filters = self._filters(machine)
            passing = np.logical_and.reduce([pools, *(each.passes for each in filters)])
            self._known[key] = filters, passing
        return self._known[key]

    def _filters(self, machine: Machine) -> list[NodeFilter]:
        index, pools = self._fleet.index, self._fleet.pools

        def unless(fault: Callable[[Pool], str | bool], rule: str, reason: str) -> NodeFilter:
            faults = {name: found for name, pool in pools.items() if (found := fault(pool))}
            return refusing({n: "" if f is True else f for n, f in faults.items()}, rule, reason)

        def refusing(faults: dict[str, str], rule: str, reason: str) -> NodeFilter:
            return NodeFilter(
                ~index.only(faults),
                Refusal(rule, reason),
                figures=lambda at: faults.get(index.names[at], ""),
            )

        def untolerated(pool: Pool) -> str:
            tolerations = machine.tolerations
            left = (t for t in pool.taints if not any(each.tolerates(t) for each in tolerations))
            return ", ".join(map(str, left))

        def unmatched(pool: Pool) -> str:
            missing = (f"{k}={v}" for k, v in machine.selector if pool.labels.get(k) != v)
            return ", ".join(f"lacks {label}" for label in missing)

        wanted = machine.machine_class
        return [
            refusing(dict(pools.unreadable), "unreadable", "cannot be read"),
            unless(lambda pool: pool.deleting, "deleting", "being deleted"),
            unless(lambda pool: not pool.ready, "ready", "not Ready"),
            unless(untolerated, "taint", "a taint is not tolerated"),
            unless(unmatched, "selector", "machinePoolSelector does not match"),
            unless(
                lambda pool: wanted not in pool.slots, "class", f"class {wanted} is not offered"
            ),
        ]


class Rules:
    def __init__(self, fleet: Fleet, *, separate_stocks: bool) -> None:
        self._fleet = fleet
        suitability = Suitability(fleet)
        slots = Slots(fleet, suitability.pools_for, separate_stocks=separate_stocks)
        self._plugins: list[Plugin[Machine]] = [suitability, slots]

    def decide(self, machine: Machine) -> Decision:
        offered = self._fleet.candidates.mask()
        return Decision(offered, [plugin.assess(machine, offered) for plugin in self._plugins])

    def verdicts(self, decision: Decision) -> list[Verdict]:
        return verdicts_of(decision, self._fleet.candidates, self._fleet.index, ADVICE)
