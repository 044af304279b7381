"""The order in which a controller deletes old pods and creates new ones."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Protocol

from extender.pods.cluster.pod import Pod

Delete = Callable[[Pod], None]


class Rollout(Protocol):
    def batches(self, delete: Delete, random: Random | None) -> Iterator[Sequence[str]]:
        """The keys of the pods to create: at the start, and again each time one of them runs."""


@dataclass(frozen=True, slots=True)
class Wave:
    delete: Sequence[Pod] = ()
    create: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class InWaves:
    """A wave begins when every pod of the one before it runs."""

    waves: Sequence[Wave] = field(default_factory=list)

    def batches(self, delete: Delete, random: Random | None) -> Iterator[Sequence[str]]:
        for wave in self.waves:
            for pod in wave.delete:
                delete(pod)
            if wave.create:
                yield wave.create
                yield from [()] * (len(wave.create) - 1)


@dataclass(frozen=True, slots=True)
class RollingUpdate:
    """A Deployment's: old pods go only as new ones run, within maxSurge and maxUnavailable."""

    broken: Sequence[Pod]
    """Old pods that are not available. They can go at once."""
    old: Sequence[Pod]
    new: Sequence[str]
    surge: int
    unavailable: int

    def batches(self, delete: Delete, random: Random | None) -> Iterator[Sequence[str]]:
        for pod in self.broken:
            delete(pod)
        old, created = list(self.old), 0
        if random:
            random.shuffle(old)
        for running in range(len(self.new) + 1):
            while old and len(old) + running > len(self.new) - self.unavailable:
                delete(old.pop())
            allowed = max(len(self.new) + self.surge - len(old), created)
            yield self.new[created:allowed]
            created = allowed


@dataclass(frozen=True, slots=True)
class NodeByNode:
    """A DaemonSet's: only so many nodes at a time, in no particular order."""

    surplus: Sequence[Pod]
    missing: Sequence[str]
    """For the nodes that have no pod. Without surge, they count as unavailable until it runs."""
    replacements: Sequence[tuple[Pod, str]]
    at_once: int
    surges: bool
    """The old pod goes only when the new one runs."""

    def batches(self, delete: Delete, random: Random | None) -> Iterator[Sequence[str]]:
        for pod in self.surplus:
            delete(pod)
        left, batch = list(reversed(self.replacements)), list(self.missing)
        if random:
            random.shuffle(left)
        starting: deque[Pod | None] = deque([None] * len(batch))
        limit = self.at_once + len(batch) * self.surges
        while starting or left:
            while left and len(starting) < limit:
                old, new = left.pop()
                if not self.surges:
                    delete(old)
                starting.append(old if self.surges else None)
                batch.append(new)
            yield batch
            batch = []
            if replaced := starting.popleft():
                delete(replaced)
