"""A store's records, found by something other than their key."""

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, TypeVar

from extender.kube.store import Store

T = TypeVar("T")


def namespace_of(key: str) -> str:
    return key.partition("/")[0]


def name_of(key: str) -> str:
    return key.rpartition("/")[2]


class Index(Generic[T]):
    """`terms` gives what a record is found under. `on_change` hears of each term touched."""

    def __init__(
        self,
        store: Store[T],
        name: str,
        terms: Callable[[str, T], Iterable[str]],
        on_change: Callable[[tuple[str, str]], None] = lambda _: None,
    ) -> None:
        self.name = f"{store.resource.kind} by {name}"
        self.store = store
        self._terms = terms
        self._on_change = on_change
        self._records: dict[str, dict[str, T]] = {}
        store.subscribe(self._update)

    def __getitem__(self, term: str) -> Mapping[str, T]:
        """By key."""
        return self._records.get(term, {})

    def _update(self, key: str, old: T | None, new: T | None) -> None:
        before = set(() if old is None else self._terms(key, old))
        for term in before:
            del self._records[term][key]
            if not self._records[term]:
                del self._records[term]
        if new is not None:
            for term in self._terms(key, new):
                self._records.setdefault(term, {})[key] = new
                before.add(term)
        for term in before:
            self._on_change((self.name, term))


def by_namespace(
    store: Store[T], on_change: Callable[[tuple[str, str]], None] = lambda _: None
) -> Index[T]:
    return Index(store, "namespace", lambda key, _: [namespace_of(key)], on_change)
