"""Undoes what a simulation has pretended in the stores."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from extender.kube.store import Store


class Journal:
    def __init__(self, stores: Sequence[Store[Any]]) -> None:
        self._unwatched = list(stores)
        self._changes: list[tuple[Store[Any], str, Any]] | None = None

    @contextlib.contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        while self._unwatched:  # Not sooner, so that filling the stores costs nothing more.
            store = self._unwatched.pop()
            store.subscribe(partial(self._record, store))
        changes: list[tuple[Store[Any], str, Any]] = []
        outer, self._changes = self._changes, changes
        try:
            yield
        finally:
            self._changes = None
            for store, key, old in reversed(changes):
                store.pretend(key, old)
            self._changes = outer

    def _record(self, store: Store[Any], key: str, old: Any, _new: Any) -> None:
        if self._changes is not None:
            self._changes.append((store, key, old))
