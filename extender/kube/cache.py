"""All the kinds that a process watches."""

import asyncio
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Gauge

from extender.kube.client import KubeClient
from extender.kube.faults import Faults
from extender.kube.fields import Fields, Json
from extender.kube.informer import Informer, Pacing
from extender.kube.resources import NODES, Resource
from extender.kube.store import Store

T = TypeVar("T")
Reference = tuple[str, str]
"""An object's kind and key."""

READS_AT_ONCE = 8
"""For one caller, so that it leaves connections for the others."""


class Cache:
    def __init__(
        self,
        client: KubeClient,
        on_change: Callable[[Reference], None],
        pacing: Pacing,
        clock: Callable[[], float],
        faults: Faults,
    ) -> None:
        self._client = client
        self._faults = faults
        self._on_change = on_change
        self._pacing = pacing
        self._clock = clock
        self._informers: dict[str, Informer] = {}
        self.stores: dict[str, Store[Any]] = {}

    def watch(self, resource: Resource, read: Callable[[Fields], T]) -> Store[T]:
        store = self.stores[resource.kind] = Store(resource, read, self._faults)
        store.subscribe(lambda key, _old, _new: self._on_change((resource.kind, key)))
        self._informers[resource.kind] = Informer(self._client, store, self._pacing, self._clock)
        return store

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for informer in self._informers.values():
                tasks.create_task(informer.run())

    async def filled(self) -> None:
        for informer in self._informers.values():
            await informer.synced.wait()

    async def fill_once(self, without: Container[str] = ()) -> None:
        """Instead of `run`, for a single look. `without` has kinds to skip. Raises ApiError.

        Nodes come first. A tie goes to the node that was seen first, and must do so in every run.
        """
        wanted = {kind: each for kind, each in self._informers.items() if kind not in without}
        if nodes := wanted.pop(NODES.kind, None):
            await nodes.fill()
        await asyncio.gather(*(informer.fill() for informer in wanted.values()))

    def report_unreadable(self) -> None:
        for store in self.stores.values():
            store.report_unreadable()

    def ages(self) -> dict[str, float]:
        """By kind: seconds since the API server last confirmed what we have."""
        now = self._clock()
        return {kind: now - informer.current_at for kind, informer in self._informers.items()}

    def older_than(self, seconds: float) -> list[str]:
        return [kind for kind, age in self.ages().items() if age > seconds]

    def publish_ages(self, metrics: CollectorRegistry) -> None:
        meaning = "Time since a cache was last confirmed."
        gauge = Gauge("extender_cache_age_seconds", meaning, ["kind"], registry=metrics)
        for kind in self.stores:
            gauge.labels(kind).set_function(partial(lambda kind: self.ages()[kind], kind))

    def reset_synced(self) -> None:
        """Between two calls of `run`: make `filled` wait for the new lists."""
        for informer in self._informers.values():
            informer.synced.clear()

    def accept(self, kind: str, raw: Json) -> None:
        """Take the reply to a write, without waiting for the watch."""
        self._informers[kind].accept(raw)

    def undefined(self) -> set[str]:
        """The kinds whose CRD is not installed."""
        return {kind for kind, informer in self._informers.items() if informer.undefined}

    def unfilled(self) -> list[str]:
        """The kinds not listed yet, each with its obstacle if there is one."""
        return [
            f"{kind} ({informer.problem})" if informer.problem else kind
            for kind, informer in self._informers.items()
            if not informer.synced.is_set()
        ]

    async def refresh(self, references: Iterable[Reference], timeout: float) -> None:
        """Read these objects from the API server now, skipping other names. Raises ApiError."""
        watched = [(kind, key) for kind, key in references if kind in self._informers]
        for first in range(0, len(watched), READS_AT_ONCE):
            batch = watched[first : first + READS_AT_ONCE]
            await asyncio.gather(*(self._informers[k].refresh(key, timeout) for k, key in batch))
