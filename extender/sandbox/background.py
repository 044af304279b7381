"""What every stand-in needs to work beside a test: tasks, watches and writes to claims."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from decimal import Decimal
from http import HTTPStatus
from typing import Any, Self

import aiohttp

from extender.sandbox import objects
from extender.sandbox.api import Api, Json, Rejected
from extender.sandbox.process import POLL_INTERVAL


def bytes_in(quantity: str) -> int:
    """Reads the spellings that the API server gives whole numbers."""
    if match := re.fullmatch(r"(\d+)([kKMGTPE])(i?)", quantity):
        power = "KMGTPE".index(match[2].upper()) + 1
        return int(int(match[1]) * (1024 if match[3] else 1000) ** power)
    return int(Decimal(quantity))


def request_of(claim: Json) -> int:
    return bytes_in(claim["spec"]["resources"]["requests"]["storage"])


def selected_node(claim: Json) -> str:
    return str(claim["metadata"].get("annotations", {}).get(objects.SELECTED_NODE, ""))


@contextlib.contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


class StandIn:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._listeners: dict[str, Callable[[str, Json], None]] = {}
        """By kind. Each gets the type of a change, and the object."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._failures: list[BaseException] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        for kind in self._listeners:
            self._spawn(self._watch(kind))
        try:
            yield self
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._failures:
                raise self._failures[0]

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (failure := task.exception()):
            self._failures.append(failure)

    async def _watch(self, kind: str) -> None:
        while True:
            with contextlib.suppress(aiohttp.ClientError, Rejected):  # The API server restarts.
                async for change, raw in self._api.watch(kind):
                    self._listeners[kind](change, raw)
            await asyncio.sleep(POLL_INTERVAL)

    async def _bind(self, claim: Json, volume: Json) -> None:
        """Creates the PersistentVolume, and then does kube-controller-manager's part."""
        reference = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
        await self._api.create(objects.merged(volume, {"spec": {"claimRef": reference}}))
        spec = {"volumeName": volume["metadata"]["name"]}
        bound = {"metadata": {"annotations": objects.BIND_COMPLETED}, "spec": spec}
        await self._patch_claim(claim, bound)
        await self._patch_claim(claim, {"status": {"phase": "Bound"}}, "/status")

    async def _is_retained(self, volume: str) -> bool:
        """Whether the PersistentVolume outlasts its claim."""
        with unless_gone():
            spec = (await self._api.get("PersistentVolume", volume))["spec"]
            return bool(spec["persistentVolumeReclaimPolicy"] == "Retain")
        return False

    async def _send_back(self, claim: Json) -> None:
        """What external-provisioner does on ResourceExhausted."""
        await self._patch_claim(claim, {"metadata": {"annotations": {objects.SELECTED_NODE: None}}})

    async def _patch_claim(self, claim: Json, patch: Json, subresource: str = "") -> None:
        name, namespace = claim["metadata"]["name"], claim["metadata"]["namespace"]
        with unless_gone():
            await self._api.patch("PersistentVolumeClaim", name + subresource, patch, namespace)
