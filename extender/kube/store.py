"""The cached objects of one kind, as small typed records."""

from collections.abc import Callable, Container, ItemsView, Iterator
from typing import Generic, TypeVar

import structlog

from extender.kube.fields import Fields, Json
from extender.kube.resources import Resource

log = structlog.get_logger()

T = TypeVar("T")


def key_of(raw: Json) -> str:
    metadata = raw["metadata"]
    name: str = metadata["name"]
    namespace = metadata.get("namespace")
    return f"{namespace}/{name}" if namespace else name


class Store(Generic[T]):
    """Records by `name` or `namespace/name`.

    Listeners get `(key, old, new)`, and only when the record differs, so a write to a field that
    we do not read costs nothing further. To them an unreadable object is absent.
    """

    def __init__(self, resource: Resource, read: Callable[[Fields], T]) -> None:
        self.resource = resource
        self.unreadable: dict[str, str] = {}
        """Why each object that has no record could not be read."""
        self._read = read
        self._records: dict[str, T] = {}
        self._listeners: list[Callable[[str, T | None, T | None], None]] = []

    def __iter__(self) -> Iterator[T]:
        return iter(self._records.values())

    def items(self) -> ItemsView[str, T]:
        return self._records.items()

    def get(self, key: str) -> T | None:
        return self._records.get(key)

    def subscribe(self, listener: Callable[[str, T | None, T | None], None]) -> None:
        self._listeners.append(listener)

    def put(self, raw: Json) -> None:
        key = key_of(raw)
        try:
            record = self._read(Fields(raw))
        except ValueError as error:
            if self.unreadable.get(key) != str(error):
                log.warning("unreadable object", kind=self.resource.kind, key=key, error=str(error))
                self.unreadable[key] = str(error)
                self._announce(key, self._records.pop(key, None), None)
            return
        self.unreadable.pop(key, None)
        old = self._records.get(key)
        if record != old:
            self._records[key] = record
            self._announce(key, old, record)

    def remove(self, key: str) -> None:
        old = self._records.pop(key, None)
        if self.unreadable.pop(key, None) or old is not None:
            self._announce(key, old, None)

    def retain(self, keys: Container[str]) -> None:
        for key in [key for key in (*self._records, *self.unreadable) if key not in keys]:
            self.remove(key)

    def _announce(self, key: str, old: T | None, new: T | None) -> None:
        for listener in self._listeners:
            try:
                listener(key, old, new)
            except Exception:  # One object must not stop the watch that all pods depend on.
                log.exception("cannot process a change", kind=self.resource.kind, key=key)
