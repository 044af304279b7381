"""Charges for expansions. The node lists the volume already, but still at its old size."""

from collections.abc import Sequence
from dataclasses import dataclass

from extender.engine.ledger import Amounts
from extender.pods.volumes.promises import CHARGE_LIMIT
from extender.pods.volumes.storage import Storage

REPORT_LIMIT = 10.0
"""How long a finished expansion stays charged on a node that does not report."""


@dataclass(slots=True)
class _Expansion:
    amounts: Amounts
    nodes: set[str]
    ends: float
    allocated: bool = False


class Growth:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._clock = storage.context.clock
        self._limit = CHARGE_LIMIT * storage.context.options.hold_timeout
        self._expansions: dict[str, _Expansion] = {}
        storage.on_volume.append(self._on_volume)
        storage.on_report.append(self._on_report)

    def tick(self) -> None:
        for name, expansion in list(self._expansions.items()):
            if expansion.nodes and expansion.ends <= self._clock():
                expansion.nodes.clear()
                self._charge(name)

    def _on_volume(self, name: str, _was_placed: bool) -> None:
        placed, earlier = self._storage.placed_volume(name), self._expansions.get(name)
        if placed and placed.growth:
            amounts = {placed.pool.resource: placed.growth}
            if earlier and not earlier.allocated and earlier.amounts == amounts:
                return
            ends = self._clock() + self._limit
            self._expansions[name] = _Expansion(amounts, set(placed.nodes), ends)
        elif not earlier:
            return
        else:
            earlier.allocated = True
            earlier.ends = min(earlier.ends, self._clock() + REPORT_LIMIT)
            earlier.nodes &= set(placed.nodes if placed else ())
        self._charge(name)

    def _on_report(self, nodes: Sequence[str]) -> None:
        for name, expansion in list(self._expansions.items()):
            if not expansion.nodes.isdisjoint(nodes):
                if expansion.allocated:
                    expansion.nodes.difference_update(nodes)
                self._charge(name)

    def _charge(self, name: str) -> None:
        """Under a key that no node lists. A size that the pool could never hold takes nothing."""
        storage, expansion, key = self._storage, self._expansions[name], f"{name}/growth"
        placed = storage.placed_volume(name)
        if nodes := [
            each for each in expansion.nodes if placed and storage.could_make(placed, each)
        ]:
            storage.ledger.charge(key, expansion.amounts, nodes)
        else:
            storage.ledger.discharge(key)
        if expansion.allocated and not expansion.nodes:
            del self._expansions[name]
