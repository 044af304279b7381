"""Keeps one store in step with the API server."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Self

import structlog

from extender.kube.client import ApiError, KubeClient, Silence
from extender.kube.faults import describe
from extender.kube.fields import Fields, Json
from extender.kube.store import Store, key_of

log = structlog.get_logger()

PAGE_SIZE = 500
PAGE_TIMEOUT = 60.0
# Decoding shares the event loop with the verbs, so once they are served it goes in small steps.
RELIST_PAGE_SIZE = 100
OBJECTS_BETWEEN_YIELDS = 5


@dataclass(frozen=True, slots=True)
class Pacing:
    """Seconds."""

    watch: int = 15
    """The API server ends each watch after this long, so longer silence means a dead connection."""
    silence: float = 20
    first_retry: float = 0.1
    last_retry: float = 3
    missing_kind: float = 2

    @classmethod
    def within(cls, max_age: float) -> Self:
        """A quiet watch proves itself only by ending, so it must end well within the age limit."""
        watch = int(min(max(max_age // 4, 1), cls().watch))
        return cls(watch=watch, silence=watch + min(watch, 5))


def _version_of(raw: Json) -> int:
    return int(raw["metadata"]["resourceVersion"])


def _identity(raw: Any) -> tuple[str, int]:
    """An object's key and version. Raises ValueError."""
    metadata = Fields(raw).child("metadata")
    metadata.required_text("name")
    return key_of(raw), int(metadata.required_text("resourceVersion"))


def _needs_a_list(error: ApiError) -> bool:
    """The server has dropped our version or the whole kind, or was restored to before it."""
    gone = error.status in (HTTPStatus.GONE, HTTPStatus.NOT_FOUND)
    return gone or "Too large resource version" in str(error)


class Informer:
    """Lists, then watches, for ever. Intermediate states may be skipped; kinds have no order."""

    def __init__(
        self,
        client: KubeClient,
        store: Store[Any],
        pacing: Pacing,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.synced = asyncio.Event()
        self.problem = ""
        self.undefined = False
        """Its CRD is not installed."""
        self.current_at = clock()
        """When the store was last known to be in step."""
        self._clock = clock
        self._client = client
        self._store = store
        self._pacing = pacing
        self._resource = store.resource
        namespace, _, name = store.resource.only.rpartition("/")
        self._path = self._resource.path(f"{namespace}/")
        self._selection = {"fieldSelector": f"metadata.name={name}"} if name else {}
        self._version = 0
        # Objects that accept() took ahead of the watch, which must not set them back.
        self._ahead: dict[str, int] = {}

    async def run(self) -> None:
        delay, listed = 0.0, False
        while True:
            await asyncio.sleep(delay)
            try:
                if not listed:
                    await self.fill()
                    listed = not self.undefined
                while listed:
                    # A quiet watch proves itself by ending, and after a failure that is urgent.
                    await self._watch(1 if self.problem else self._pacing.watch)
                    delay, self.problem = 0, ""
                delay = self._pacing.missing_kind
                continue
            except ApiError as error:
                self._report(str(error), "info" if error.status == HTTPStatus.GONE else "warning")
                listed &= not _needs_a_list(error)
                asked = error.retry_after
            except Exception as error:
                self._report(describe(error), "exception")
                asked = 0
            delay = min(max(delay * 2, self._pacing.first_retry), self._pacing.last_retry)
            delay = max(delay, asked)

    async def fill(self) -> None:
        """List once. Raises ApiError."""
        try:
            await self._list()
            self.undefined, self.problem = False, ""
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND or not self._resource.custom:
                raise
            self.undefined = True
            self._report("its CRD is not installed, so it counts as empty", "info")
            self._store.retain(())
        self.current_at = self._clock()
        self.synced.set()

    async def refresh(self, key: str, timeout: float) -> None:
        """Read one object now, in case the watch is behind."""
        if key.rpartition("/")[2] in ("", ".", ".."):  # As a path, this is some other object.
            return
        try:
            raw = await self._client.get(self._resource.path(key), timeout=timeout)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return
            raise
        self.accept(raw)

    def accept(self, raw: Json) -> None:
        """Take an object that did not come from the watch, unless the watch is further on."""
        key = key_of(raw)
        if _version_of(raw) > max(self._version, self._ahead.get(key, 0)):
            self._ahead[key] = _version_of(raw)
            self._store.put(raw)

    def _report(self, problem: str, level: str) -> None:
        if problem != self.problem:
            getattr(log, level)("not watching", kind=self._resource.kind, cause=problem)
        self.problem = problem

    async def _list(self) -> None:
        self._ahead.clear()
        listed: set[str] = set()
        limit = RELIST_PAGE_SIZE if self.synced.is_set() else PAGE_SIZE
        query = {**self._selection, "limit": str(limit)}

        async def take(raw: Any) -> None:
            try:
                key, version = _identity(raw)
            except ValueError as error:
                self._skip(error)
                return
            listed.add(key)
            if self._ahead.get(key, 0) <= version:
                self._store.put(raw)
            if self.synced.is_set() and len(listed) % OBJECTS_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)

        while True:
            page = await self._client.list_page(self._path, query, PAGE_TIMEOUT, take)
            self._version = _version_of(page)
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                break
        self._ahead = {key: at for key, at in self._ahead.items() if at > self._version}
        self._store.retain(listed | self._ahead.keys())
        log.info("listed", kind=self._resource.kind, objects=len(listed))

    async def _watch(self, seconds: int) -> None:
        query = {
            **self._selection,
            "resourceVersion": str(self._version),
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        events = self._client.watch(self._path, query, self._pacing.silence)
        count, in_step = 0, True
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    if in_step := self._apply(event):
                        self.current_at = self._clock()
                        count += 1
                    if count % OBJECTS_BETWEEN_YIELDS == 0:
                        await asyncio.sleep(0)
            if in_step:
                self.current_at = self._clock()
        except Silence:
            log.warning("the watch fell silent; reconnecting", kind=self._resource.kind)
        if not count:  # A server that ends watches at once must not be asked in a tight loop.
            await asyncio.sleep(self._pacing.first_retry)

    def _apply(self, event: Any) -> bool:
        """Whether it could be understood."""
        try:
            fields = Fields(event, "event")
            change, raw = fields.required_text("type"), fields.child("object")
            if change == "ERROR":
                raise ApiError(raw.integer("code"), raw.text("message") or "the watch failed")
            if change == "BOOKMARK":
                self._version = int(raw.child("metadata").required_text("resourceVersion"))
                return True
            key, self._version = _identity(raw.data)
        except ValueError as error:
            self._skip(error)
            return False
        if self._version >= (taken := self._ahead.get(key, 0)):
            self._ahead.pop(key, None)
            if change == "DELETED":
                self._store.remove(key)
            elif not taken or self._version > taken:
                self._store.put(raw.data)
        return True

    def _skip(self, error: ValueError) -> None:
        """Not even its name can be read."""
        self._store.faults.unreadable(self._resource, "", "", str(error))
