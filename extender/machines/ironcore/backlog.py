"""The machines that have no pool, oldest first."""

import bisect
import heapq
from collections import Counter
from collections.abc import Container

from extender.engine.signals import Signals
from extender.machines.ironcore.records import Machine

BACKLOG_SHRANK = ("machine backlog", "")
"""A machine has stopped waiting, or has lost its claim to kept room."""

MOST_KINDS = 256
"""How many kinds of older machine one decision looks at."""


def _age(machine: Machine) -> tuple[str, str]:
    return machine.age_order


class Backlog:
    """Machines of one kind (class, selector and tolerations) suit the same pools."""

    def __init__(self, signals: Signals) -> None:
        self.classes = Counter[str]()
        """How many machines of each class wait."""
        self._signals = signals
        self._by_kind: dict[object, list[Machine]] = {}
        self._rejected: set[str] = set()

    def add(self, machine: Machine) -> None:
        self.classes[machine.machine_class] += 1
        bisect.insort(self._by_kind.setdefault(machine.kind, []), machine, key=_age)

    def remove(self, machine: Machine) -> None:
        self.classes -= Counter([machine.machine_class])
        machines = self._by_kind[machine.kind]
        del machines[bisect.bisect_left(machines, machine.age_order, key=_age)]
        if not machines:
            del self._by_kind[machine.kind]
        self._rejected.discard(machine.uid)
        self._signals.emit(BACKLOG_SHRANK)

    def mark_rejected(self, uid: str) -> None:
        """The API server rejects this machine's patch, so room that is kept for it is wasted."""
        self._rejected.add(uid)
        self._signals.emit(BACKLOG_SHRANK)

    def ahead_of(self, machine: Machine, being_placed: Container[str]) -> list[Machine]:
        """The oldest machine of each kind that is older than this one, oldest first."""
        oldest, age = [], machine.age_order
        for machines in self._by_kind.values():
            for each in machines:
                if each.age_order >= age:
                    break
                if each.uid not in being_placed and each.uid not in self._rejected:
                    oldest.append(each)
                    break
        return heapq.nsmallest(MOST_KINDS, oldest, key=_age)
