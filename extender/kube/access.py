"""Asks the API server which permissions an account lacks."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import NamedTuple

import structlog

from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import FieldError, Fields, Json

log = structlog.get_logger()

REVIEWS_IN_FLIGHT = 8
RECHECK_SECONDS = 60.0
RETRY_SECONDS = 3.0
"""Replaces RECHECK_SECONDS while a permission is denied, or the API server does not answer."""
DENIALS_TO_REVOKE = 3
"""An API server that has just started denies everything until it has read the roles."""


class Permission(NamedTuple):
    verb: str
    group: str
    resource: str
    """With its subresource, if any: `pods/status`."""
    key: str = ""
    """The one object that it is needed on. Empty for the whole cluster."""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource} {self.key}".strip()


TO_REVIEW = Permission("create", "authorization.k8s.io", "selfsubjectaccessreviews")
"""Kubernetes gives it to every account, through the built-in role system:basic-user."""


async def denied(
    client: KubeClient, permissions: Iterable[Permission], subject: Json | None = None
) -> list[Permission]:
    """The permissions that the client's account lacks, or the `user` and `groups` in `subject`.

    Raises ApiError, also if an authorizer failed and so left a permission undecided.
    """
    reviews = "subjectaccessreviews" if subject else TO_REVIEW.resource
    slots = asyncio.Semaphore(REVIEWS_IN_FLIGHT)

    async def is_allowed(permission: Permission) -> bool:
        resource, _, subresource = permission.resource.partition("/")
        namespace, _, name = permission.key.rpartition("/")
        asked = {"verb": permission.verb, "group": permission.group, "resource": resource}
        asked |= {"subresource": subresource, "namespace": namespace, "name": name}
        body = {"spec": {**(subject or {}), "resourceAttributes": asked}}
        async with slots:
            review = await client.create(f"/apis/{TO_REVIEW.group}/v1/{reviews}", body)
        status = Fields(review).child("status")
        if not status.flag("allowed") and (cause := status.text("evaluationError")):
            message = f"cannot tell whether it is allowed to {permission}: {cause}"
            raise ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, message)
        return status.flag("allowed")

    tasks = {each: asyncio.create_task(is_allowed(each)) for each in sorted(permissions)}
    try:
        await asyncio.gather(*tasks.values())
    finally:
        for task in tasks.values():
            task.cancel()
    return [permission for permission, task in tasks.items() if not task.result()]


class AccessCheck:
    """Keeps track of the needed permissions that our own account lacks.

    A check that gets no answer changes nothing, so an absent API server never looks like a denial.
    """

    def __init__(
        self,
        client: KubeClient,
        needed: Callable[[], Iterable[Permission]],
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._client = client
        self._needed = needed
        self._sleep = sleep
        self._denials: Counter[Permission] = Counter()
        """How many checks in a row have denied each permission."""
        self.missing: list[Permission] = []
        self.passed = asyncio.Event()
        """Set once a check has found every permission granted."""

    async def run(self) -> None:
        failure = ""
        while True:
            try:
                await self._check()
                failure = ""
            except (ApiError, FieldError) as error:
                if str(error) != failure:
                    log.warning("cannot check permissions", cause=str(error))
                failure = str(error)
            await self._sleep(RETRY_SECONDS if failure or self._denials else RECHECK_SECONDS)

    async def _check(self) -> None:
        try:
            # While some are denied only those are asked about, until they are all granted.
            lacking = await denied(self._client, self._denials)
            lacking = lacking or await denied(self._client, self._needed())
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            lacking = [TO_REVIEW]
        self._denials = Counter({each: self._denials[each] + 1 for each in lacking})
        enough = DENIALS_TO_REVOKE if self.passed.is_set() and not self.missing else 1
        missing = [each for each in lacking if self._denials[each] >= enough]
        if missing and missing != self.missing:
            log.warning("permissions are missing", permissions=", ".join(map(str, missing)))
        self.missing = missing
        if not lacking:
            self.passed.set()
