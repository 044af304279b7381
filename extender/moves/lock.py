"""Lets one command at a time move pods and volumes, by holding a Lease.

Two commands would each see a whole workload and no migration, and then both go ahead.
"""

import asyncio
import contextlib
import math
import os
import socket
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from http import HTTPStatus

from extender.errors import CommandError
from extender.kube.client import REQUEST_TIMEOUT, ApiError, KubeClient
from extender.kube.fields import Fields, Json
from extender.kube.resources import LEASES

NAMESPACE, NAME = "kube-system", "kube-placement-extender-moves"
"""The same for every operator and installation."""
DURATION = 15
"""A Lease that stays unchanged for so many seconds belongs to a command that was killed."""
RENEWAL_INTERVAL = 2.0
_PATH = LEASES.path(f"{NAMESPACE}/{NAME}")


class Lock:
    """No clocks are compared, and each write to the Lease is conditional on its version."""

    def __init__(
        self,
        client: KubeClient,
        command: str,
        clock: Callable[[], float] = time.time,  # Unlike the monotonic one, it runs in a suspend.
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._client = client
        self._clock = clock
        self._sleep = sleep
        where = f"{socket.gethostname()}, process {os.getpid()}, run {uuid.uuid4().hex[:8]}"
        self._identity = f"`{command}` on {where}"
        self._renewed = -math.inf
        self._renewing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def held(self, show: Callable[[str], None]) -> AsyncIterator[None]:
        """Raises CommandError if another command is at work."""
        await self._acquire(show)
        renewals = asyncio.create_task(self._keep_renewing())
        try:
            yield
        finally:
            async with self._renewing:
                renewals.cancel()
            with contextlib.suppress(ApiError):  # It is left to expire.
                if _holder(lease := await self._read()) == self._identity:
                    await self._write(lease, {"holderIdentity": None})

    async def confirm(self) -> None:
        """Returns only if a request that starts now ends before anyone else can take over."""
        if not 0 <= self._clock() - self._renewed < DURATION - REQUEST_TIMEOUT:
            await self._renew()

    async def _acquire(self, show: Callable[[str], None]) -> None:
        first, since = await self._read(), self._clock()
        lease = first
        while _holder(lease) and self._clock() - since < DURATION:
            show(f"waiting up to {DURATION} s to see whether {_holder(lease)} is still running")
            await self._sleep(RENEWAL_INTERVAL / 4)
            if _holder(lease := await self._read()) and _version(lease) != _version(first):
                raise _busy(lease)
        if not await self._claim(lease):
            raise _busy(await self._read())

    async def _keep_renewing(self) -> None:
        with contextlib.suppress(CommandError):  # The command learns of it before its next write.
            while True:
                await asyncio.sleep(RENEWAL_INTERVAL)
                with contextlib.suppress(ApiError):
                    await self._renew()

    async def _renew(self) -> None:
        """A Lease that has been lost is not taken again: the other command has changed things."""
        async with self._renewing:
            while _holder(lease := await self._read()) == self._identity:
                if await self._claim(lease):
                    return
            self._renewed = -math.inf
        raise CommandError(
            f"stopped, since {_holder(lease) or 'another command'} took over while this one was "
            "paused or cut off. When that has ended, the same command resumes."
        )

    async def _claim(self, lease: Fields) -> bool:
        started, now = self._clock(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": self._identity, "leaseDurationSeconds": DURATION}
        if written := await self._write(lease, spec | {"renewTime": now}):
            self._renewed = started
        return written

    async def _write(self, lease: Fields, spec: Json) -> bool:
        """False if someone else has written it since it was read."""
        if not lease:  # Unlike a create, an apply can be permitted for this one name.
            empty = {"apiVersion": LEASES.api_version, "kind": LEASES.kind}
            if _holder(lease := Fields(await self._client.apply(_PATH, empty))):
                return False
        try:
            unchanged = {"resourceVersion": _version(lease)}
            await self._client.merge_patch(_PATH, {"metadata": unchanged, "spec": spec})
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            return False
        return True

    async def _read(self) -> Fields:
        try:
            return Fields(await self._client.get(_PATH))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return Fields({})


def _holder(lease: Fields) -> str:
    return lease.child("spec").text("holderIdentity")


def _version(lease: Fields) -> str:
    return lease.child("metadata").text("resourceVersion")


def _busy(lease: Fields) -> CommandError:
    return CommandError(
        f"nothing was changed, since {_holder(lease) or 'another command'} is moving pods or "
        "volumes. Wait for it, or stop it with Ctrl-C, which is safe."
    )
