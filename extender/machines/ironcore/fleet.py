"""The pools and their machines, kept in the ledger."""

from extender.engine.ledger import Ledger, Phase, Reservation, Supply
from extender.engine.nodes import Candidates, NodeIndex
from extender.engine.signals import Clock, Signals
from extender.kube.cache import Cache
from extender.kube.client import KubeClient
from extender.kube.faults import Faults
from extender.kube.informer import Pacing
from extender.machines.ironcore.backlog import Backlog
from extender.machines.ironcore.records import (
    MACHINES,
    POOLS,
    Machine,
    Pool,
    read_machine,
    read_pool,
)

ANY_POOL = ("machine pools", "")
"""A pool came or went, or changed in something that we read."""


class Fleet:
    """Each machine class is a resource, and each machine is reserved under its UID."""

    def __init__(self, client: KubeClient, pacing: Pacing, clock: Clock, faults: Faults) -> None:
        self.faults = faults
        self.signals = Signals()
        self.index = NodeIndex()
        self.ledger = Ledger(self.index, self.signals, clock)
        self.cache = Cache(client, self.signals.emit, pacing, clock, faults)
        self.machines = self.cache.watch(MACHINES, read_machine)
        self.pools = self.cache.watch(POOLS, read_pool)
        self.classes: set[str] = set()
        """Those that a pool has offered, or has had a machine of."""
        self.backlog = Backlog(self.signals)
        self._candidates: Candidates | None = None
        self.machines.subscribe(self._on_machine)
        self.pools.subscribe(self._on_pool)

    @property
    def candidates(self) -> Candidates:
        """Every pool, in the order that settles ties."""
        if not self._candidates:
            names = [name for name, _ in self.pools.items()]
            self._candidates = Candidates(self.index, sorted([*names, *self.pools.unreadable]))
        return self._candidates

    def _on_pool(self, name: str, _old: Pool | None, new: Pool | None) -> None:
        slots = new.slots if new else {}
        self.classes.update(slots)
        self.ledger.report(name, {each: Supply(count) for each, count in slots.items()})
        self._candidates = None
        self.signals.emit(ANY_POOL)

    def _on_machine(self, _key: str, old: Machine | None, new: Machine | None) -> None:
        if old and old.waiting:
            self.backlog.remove(old)
        if new and new.waiting:
            self.backlog.add(new)
        if old and (not new or new.uid != old.uid or (old.pool and not new.pool)):
            self.ledger.put(old.uid, None)
        if new and new.pool:
            self.classes.add(new.machine_class)
            slot = {new.machine_class: 1}
            self.ledger.put(new.uid, Reservation(Phase.PROVISIONED, slot, (new.pool,)))
