"""The reads, writes and waits that carrying out a plan takes, with the operator's credentials."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from extender.errors import CommandError
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields, Json
from extender.kube.resources import Resource
from extender.moves.lock import Lock
from extender.moves.survey import list_all

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0


class Stuck(CommandError):
    """A step cannot go on. The message has the cause, and a safe way on."""


def uid_of(anything: Fields) -> str:
    return anything.child("metadata").text("uid")


def is_deleting(anything: Fields) -> bool:
    return anything.child("metadata").has("deletionTimestamp")


def annotation(anything: Fields, key: str) -> str:
    return anything.child("metadata").child("annotations").text(key)


class Api:
    """Nothing is cached: each decision to write rests on a fresh read."""

    def __init__(self, client: KubeClient, timeout: float, show: Callable[[str], None]) -> None:
        self.client = client
        self.waits = 0
        """How often something was not yet so."""
        self._timeout = timeout
        self._show = show
        self._lock: Lock | None = None

    @contextlib.asynccontextmanager
    async def exclusively(self, command: str) -> AsyncIterator[None]:
        """Within this no other command moves anything. Plan inside it, or the plan may be stale."""
        self._lock = Lock(self.client, command)
        try:
            async with self._lock.held(self._show):
                yield
        finally:
            self._lock = None

    async def _before_writing(self) -> None:
        if self._lock:
            await self._lock.confirm()

    async def get(self, resource: Resource, key: str) -> Fields:
        """Empty if there is none."""
        try:
            return Fields(await self.client.get(resource.path(key)))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return Fields({})

    async def list(self, resource: Resource, namespace: str = "") -> list[Fields]:
        return await list_all(self.client, resource, namespace)

    async def create(self, path: str, body: Json) -> None:
        await self._before_writing()
        await self.client.create(path, body)

    async def update(
        self, resource: Resource, key: str, change: Callable[[Fields], Json | None]
    ) -> None:
        """Merge-patch the object as `change` says, provided that it is still as `change` saw it."""
        while (current := await self.get(resource, key)) and (patch := change(current)):
            version = {"resourceVersion": current.child("metadata").text("resourceVersion")}
            patch["metadata"] = patch.get("metadata", {}) | version
            await self._before_writing()
            try:
                await self.client.merge_patch(resource.path(key), patch)
                return
            except ApiError as error:
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise

    async def delete(self, resource: Resource, key: str, uid: str, **options: int) -> None:
        await self._before_writing()
        try:
            await self.client.delete(resource.path(key), uid, **options)
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise

    async def wait(self, obstacle: Callable[[], Awaitable[str]], way_on: str = "") -> None:
        """Until `obstacle` names none. Raises Stuck with the last one."""
        deadline, pause = time.monotonic() + self._timeout, FIRST_PAUSE
        while why := await obstacle():
            if time.monotonic() >= deadline:
                raise Stuck(f"stopped after {self._timeout:g} s: {why}. {way_on}".strip())
            self.waits += 1
            self._show(f"waiting: {why}")
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, LONGEST_PAUSE)
