"""The order in which a controller deletes old pods and creates new ones."""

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
