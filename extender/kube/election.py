"""Competes for a Lease, so that one of several instances acts."""

import asyncio
import math
import socket
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus

import structlog

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields, Json
from extender.kube.resources import LEASES

log = structlog.get_logger()

# Shares of the Lease's duration. At 15 s, a write begun at the last moment has the client's whole
# time limit to land before anyone else can take over.
ACTING_SHARE = 7 / 15
RENEWAL_SHARE = 2 / 15
READINESS_POLL = 0.1


class Election:
    """No clocks are compared: a Lease expires once we have seen it unchanged for its duration."""

    def __init__(
        self,
        client: KubeClient,
        key: str,
        duration: float,
        clock: Callable[[], float],
        ready: Callable[[], bool] = lambda: True,
    ) -> None:
        """While `ready` is false we neither take the Lease nor renew it."""
        self.key = key
        self.problem = ""
        self._client = client
        self._duration = duration
        self._clock = clock
        self._ready = ready
        self._ever_claimed = False
        self._identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self._seen = ("", 0.0)
        """Its version, and since when."""
        self._ours_until = -math.inf

    @property
    def leading(self) -> bool:
        return self._clock() < self._ours_until

    async def run(self) -> None:
        while True:
            while not self._ready():
                await asyncio.sleep(READINESS_POLL)
            await self.step()
            await asyncio.sleep(self._duration * RENEWAL_SHARE)

    async def step(self) -> None:
        """Take or renew the Lease, if we may."""
        if not self._ready():
            return
        started, problem = self._clock(), ""
        try:
            ours = await self._claim()
            self._ours_until = started + self._duration * ACTING_SHARE if ours else -math.inf
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # Someone else was quicker.
                problem = f"cannot use Lease {self.key}: {error}"
        if problem and problem != self.problem:
            log.warning(problem)
        self.problem = problem

    async def resign(self) -> None:
        """Let the next instance start at once."""
        self._ours_until = -math.inf
        if not self._ever_claimed:  # So that an unreachable API server does not delay our exit.
            return
        try:
            lease = Fields(await self._client.get(LEASES.path(self.key)))
            if lease.child("spec").text("holderIdentity") == self._identity:
                await self._update(lease, {"holderIdentity": None})
        except ApiError as error:
            log.info("the Lease is left to expire", error=str(error))

    async def _claim(self) -> bool:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        renewed: Json = {"renewTime": now, "leaseDurationSeconds": math.ceil(self._duration)}
        acquired = renewed | {"holderIdentity": self._identity, "acquireTime": now}
        try:
            lease = Fields(await self._client.get(LEASES.path(self.key)))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            # If it was deleted under a leader, that leader acts until its time is up.
            if self._seen[0] and not self.leading and not self._unchanged_for("gone", 0):
                return False
            namespace, _, name = self.key.partition("/")
            body = {"metadata": {"name": name}, "spec": acquired}
            self._ever_claimed = True
            await self._client.create(LEASES.path(f"{namespace}/"), body)
            return True
        spec = lease.child("spec")
        holder = spec.text("holderIdentity")
        version = lease.child("metadata").text("resourceVersion")
        expired = self._unchanged_for(version, spec.integer("leaseDurationSeconds"))
        if holder == self._identity:
            await self._update(lease, renewed)
        elif expired or not holder:
            transitions = spec.integer("leaseTransitions") + 1
            await self._update(lease, acquired | {"leaseTransitions": transitions})
        else:
            return False
        return True

    def _unchanged_for(self, version: str, seconds: int) -> bool:
        """Zero seconds stands for our own duration."""
        if version != self._seen[0]:
            self._seen = version, self._clock()
        return self._clock() - self._seen[1] >= (seconds or self._duration)

    async def _update(self, lease: Fields, spec: Json) -> None:
        self._ever_claimed = True
        unchanged = {"resourceVersion": lease.child("metadata").text("resourceVersion")}
        await self._client.merge_patch(LEASES.path(self.key), {"metadata": unchanged, "spec": spec})
