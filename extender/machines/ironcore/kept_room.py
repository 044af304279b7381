"""Keeps one pool's room for the oldest waiting machine, so that smaller ones cannot starve it.

Nothing is stored: the choice follows from the pools and the machines, so a standby and `explain`
make the same one. The kept pool takes no smaller machine, so it only gets emptier, and the choice
moves only to a pool that is closer still to fitting the machine.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from extender.engine.nodes import Candidates, Mask, Values, some
from extender.engine.plugins import NodeFilter, Refusal
from extender.machines.ironcore.records import Machine

Shares = NDArray[np.float64]
"""Of each pool's host."""

ROUNDING = 1e-9
"""So that thirds add up to one."""


class KeptRoom:
    def __init__(
        self,
        pools: Candidates,
        capacities: Mapping[str, Values],
        taken: Shares,
        suitable: Callable[[Machine], Mask],
    ) -> None:
        """`capacities` is by class. `suitable` gives the pools that would do, were they empty."""
        self._by_name = pools.positions
        self._capacities = capacities
        self._taken = taken
        self._suitable = suitable

    def filter_for(self, machine: Machine, older: Iterable[Machine]) -> NodeFilter:
        """Refuses a pool where this machine would take room that an older, larger one needs."""
        own, kept_for = self._capacities[machine.machine_class], dict[int, str]()
        for waiting, at in self._kept_pools(older):
            theirs = self._capacities[waiting.machine_class][at]
            if own[at] > theirs and self._taken[at] + 1 / own[at] + 1 / theirs > 1 + ROUNDING:
                kept_for[at] = f"for {waiting.key}, of class {waiting.machine_class}"
        passes = np.ones(len(own), np.bool_)
        passes[list(kept_for)] = False
        refusal = Refusal("kept", "the room is kept for an older, larger machine")
        return NodeFilter(passes, refusal, figures=lambda at: kept_for.get(at, ""))

    def _kept_pools(self, oldest_first: Iterable[Machine]) -> Iterator[tuple[Machine, int]]:
        """A pool can be kept only by the oldest machine that it suits, and each keeps just one."""
        unclaimed = np.ones(len(self._taken), np.bool_)
        for machine in oldest_first:
            if (capacity := self._capacities.get(machine.machine_class)) is None:
                continue
            pools = unclaimed & (capacity > 0) & self._suitable(machine)
            if not some(pools):
                continue
            unclaimed &= ~pools
            needed = np.where(pools, self._taken + 1 / np.maximum(capacity, 1), np.inf)
            # If it fits on two pools, one smaller machine cannot take both from it.
            if np.count_nonzero(needed <= 1 + ROUNDING) < 2:
                closest = needed[self._by_name] <= needed.min() + ROUNDING
                yield machine, int(self._by_name[closest.argmax()])
