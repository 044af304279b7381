"""A store's records, found by namespace."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from extender.kube.store import Store

T = TypeVar("T")


def namespace_of(key: str) -> str:
    return key.partition("/")[0]


def name_of(key: str) -> str:
    return key.rpartition("/")[2]


class ByNamespace(Generic[T]):
    def __init__(self, store: Store[T]) -> None:
        self._records: dict[str, dict[str, T]] = {}
        store.subscribe(self._on_change)

    def __getitem__(self, namespace: str) -> Mapping[str, T]:
        """By key."""
        return self._records.get(namespace, {})

    def _on_change(self, key: str, _old: T | None, new: T | None) -> None:
        records = self._records.setdefault(namespace_of(key), {})
        if new is None:
            records.pop(key, None)
        else:
            records[key] = new
        if not records:
            del self._records[namespace_of(key)]
