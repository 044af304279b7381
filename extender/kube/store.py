"""The cached objects of one kind, as small typed records."""

import contextlib
from collections.abc import Callable, Container, ItemsView, Iterator
from typing import Generic, TypeVar

from extender.kube.faults import Faults, describe
from extender.kube.fields import Fields, Json
from extender.kube.resources import Resource

T = TypeVar("T")


def key_of(raw: Json) -> str:
    metadata = raw["metadata"]
    name: str = metadata["name"]
    namespace = metadata.get("namespace")
    return f"{namespace}/{name}" if namespace else name


def _uid_of(raw: Json) -> str:
    return str(raw["metadata"].get("uid", ""))


class Store(Generic[T]):
    """Records by `name` or `namespace/name`.

    Listeners get `(key, old, new)`, and only when the record differs, so a write to a field that
    we do not read costs nothing further. To them an unreadable object is absent, unless the kind
    has a `fallback`.
    """

    def __init__(self, resource: Resource, read: Callable[[Fields], T], faults: Faults) -> None:
        self.resource = resource
        self.faults = faults
        self.unreadable: dict[str, str] = {}
        """Why each such object could not be read."""
        self._unreadable_uids: dict[str, str] = {}
        self.fallback: Callable[[Fields], T] | None = None
        """Makes a cautious record for an unreadable object, where its absence would lift a rule.

        The object is still listed in `unreadable`, and has no record if this raises ValueError.
        """
        self.uid_of: Callable[[T], str] | None = None
        """If set, listeners see an object go before another of its name comes, even in a relist."""
        self._read = read
        self._records: dict[str, T] = {}
        self._listeners: list[Callable[[str, T | None, T | None], None]] = []
        self._real_only: set[Callable[[str, T | None, T | None], None]] = set()

    def __iter__(self) -> Iterator[T]:
        return iter(self._records.values())

    @property
    def count(self) -> int:
        return len(self._records)

    def items(self) -> ItemsView[str, T]:
        return self._records.items()

    def get(self, key: str) -> T | None:
        return self._records.get(key)

    def subscribe(
        self, listener: Callable[[str, T | None, T | None], None], *, real_only: bool = False
    ) -> None:
        """With `real_only`, the listener does not hear of what is pretended."""
        self._listeners.append(listener)
        if real_only:
            self._real_only.add(listener)

    def put(self, raw: Json) -> None:
        key = key_of(raw)
        try:
            record = self._read(Fields(raw))
        except ValueError as error:
            self.faults.unreadable(self.resource, key, _uid_of(raw), str(error))
            self._set_aside(key, raw, str(error))
        except Exception as error:
            self.faults.failed(self.resource, key, _uid_of(raw), error)
            self._set_aside(key, raw, describe(error))
        else:
            mended = bool(self.unreadable) and self._forget_problem(key)
            old = self._records.get(key)
            if self._replaces(old, record):
                self.remove(key)
                old = None
            if mended or record != old:
                self._records[key] = record
                self._announce(key, old, record, raw)

    def pretend(self, key: str, record: T | None) -> None:
        """For a copy of the cluster that nothing is watching. None removes the record."""
        if self._replaces(self._records.get(key), record):
            self.pretend(key, None)
        old = self._records.pop(key, None) if record is None else self._records.get(key)
        if record is not None:
            self._records[key] = record
        for listener in self._listeners:
            if listener not in self._real_only:
                listener(key, old, record)

    def remove(self, key: str) -> None:
        old = self._records.pop(key, None)
        if self._forget_problem(key) or old is not None:
            self._announce(key, old, None)

    def retain(self, keys: Container[str]) -> None:
        for key in [key for key in (*self._records, *self.unreadable) if key not in keys]:
            self.remove(key)

    def report_unreadable(self) -> None:
        """Again, for those that were met while no Events were being posted."""
        for key, problem in self.unreadable.items():
            self.faults.unreadable(self.resource, key, self._unreadable_uids[key], problem)

    def _replaces(self, old: T | None, new: T | None) -> bool:
        return bool(self.uid_of and old and new and self.uid_of(old) != self.uid_of(new))

    def _set_aside(self, key: str, raw: Json, problem: str) -> None:
        self._unreadable_uids[key] = _uid_of(raw)
        old, new = self._records.pop(key, None), None
        if self.fallback:
            with contextlib.suppress(ValueError):
                self._records[key] = new = self.fallback(Fields(raw))
        if self.unreadable.get(key) != problem or new != old:
            self.unreadable[key] = problem
            self._announce(key, old, new, raw)

    def _forget_problem(self, key: str) -> bool:
        self._unreadable_uids.pop(key, None)
        return self.unreadable.pop(key, None) is not None

    def _announce(self, key: str, old: T | None, new: T | None, raw: Json | None = None) -> None:
        for listener in self._listeners:
            try:
                listener(key, old, new)
            except Exception as error:
                self.faults.failed(self.resource, key, _uid_of(raw) if raw else "", error)
