"""The only code in `pods` that changes a reservation in the ledger."""

from collections.abc import Callable, Sequence

from extender.engine.groups import Groups
from extender.pods.volumes.reservations.records import Outcome
from extender.pods.volumes.storage import Storage

Recompute = Callable[[], None]


class ReservationWriter:
    """Writes an outcome, and has it worked out again when a report or the clock can change it."""

    def __init__(self, storage: Storage) -> None:
        self._ledger = storage.ledger
        self._context = storage.context
        self._nodes_of: dict[str, tuple[str, ...]] = {}
        self._by_node: Groups[str, str, Recompute] = Groups()
        storage.on_report.append(self._on_report)

    def write(self, key: str, outcome: Outcome, recompute: Recompute) -> None:
        self._ledger.put(key, outcome.reservation)
        self._context.deadlines.at(("reservation", key), outcome.valid_until, recompute)
        if outcome.depends_on == self._nodes_of.get(key, ()):
            return
        for node in self._nodes_of.pop(key, ()):
            self._by_node.drop(node, key)
        for node in outcome.depends_on:
            self._nodes_of[key] = outcome.depends_on
            self._by_node.put(node, key, recompute)

    def _on_report(self, nodes: Sequence[str]) -> None:
        affected = [each for node in nodes for each in self._by_node[node].values()]
        for recompute in affected:
            recompute()
