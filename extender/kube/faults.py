"""Keeps one object's failure with that object, and says why in an Event, the log and a metric."""

import contextlib
from collections.abc import Iterator

import structlog
from cachetools import LRUCache
from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter

from extender.kube.events import EventPoster, Notice
from extender.kube.resources import Resource

log = structlog.get_logger()

_NO_OBJECT = Resource("none", "", "")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error)[:300].split())}".removesuffix(": ")


class Faults:
    def __init__(
        self, events: EventPoster | None = None, metrics: CollectorRegistry | None = None
    ) -> None:
        self._events = events
        # A waiting pod fails again at each retry, and that is no news.
        self._last: LRUCache[tuple[str, str, str], int] = LRUCache(100_000)
        self._count = Counter(
            "extender_object_failures",
            "Objects that could not be read or judged, by kind.",
            ["kind"],
            registry=metrics,
        )

    def unreadable(self, resource: Resource, key: str, uid: str, cause: str) -> None:
        message = f"The extender cannot read this {resource.kind}: {cause}"
        self._report(Notice(resource, key, uid, "Unreadable", message))

    def failed(self, resource: Resource, key: str, uid: str, error: Exception) -> None:
        message = f"The extender failed on this {resource.kind}: {describe(error)}"
        self._report(Notice(resource, key, uid, "InternalError", message), error)

    def guard(self, resource: Resource, key: str, uid: str) -> "_Guard":
        """Reports whatever the work on this object raises, and goes on after it."""
        return _Guard(self, resource, key, uid)

    @contextlib.contextmanager
    def shield(self, work: str) -> Iterator[None]:
        """The same, for a failure that no one object can be blamed for."""
        try:
            yield
        except Exception as error:
            message = f"The extender failed in {work}: {describe(error)}"
            self._report(Notice(_NO_OBJECT, "", work, "InternalError", message), error)

    def _report(self, notice: Notice, error: Exception | None = None) -> None:
        kind = notice.resource.kind
        subject = kind, notice.uid or notice.key, notice.reason
        if self._last.get(subject) != hash(notice.message):
            self._last[subject] = hash(notice.message)
            self._count.labels(kind).inc()
            write = log.error if error else log.warning
            write(notice.message, reason=notice.reason, kind=kind, key=notice.key, exc_info=error)
        if self._events and notice.key:
            self._events.post(notice)


class _Guard(Struct):
    """Every pod passes through several, and a generator would cost more."""

    faults: Faults
    resource: Resource
    key: str
    uid: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.faults.failed(self.resource, self.key, self.uid, error)
        return True
