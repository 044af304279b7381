"""The check of our own permissions, against a stand-in authorizer and with stepped time."""

import asyncio

import pytest

from extender.kube.access import (
    DENIALS_TO_REVOKE,
    RECHECK_SECONDS,
    RETRY_SECONDS,
    TO_REVIEW,
    AccessCheck,
    Permission,
)
from extender.kube.client import ApiError, Silence
from tests.support.world import World

NOMINATE = Permission("patch", "", "pods/status")
LIST_NODES = Permission("list", "", "nodes")
FAILURES = [
    Silence(),
    ApiError(503, "shutting down"),
    {"status": {"allowed": False, "evaluationError": "the webhook timed out"}},
    {"status": "garbled"},
]


class Authorizer:
    def __init__(self):
        self.denies = set()
        self.failure = None
        self.check = AccessCheck(self, lambda: [NOMINATE, LIST_NODES], self._sleep)
        self._sleeps = asyncio.Queue()
        self._waking = asyncio.Queue()

    async def create(self, _path, body):
        if isinstance(self.failure, Exception):
            raise self.failure
        asked = body["spec"]["resourceAttributes"]
        resource = f"{asked['resource']}/{asked['subresource']}".rstrip("/")
        allowed = Permission(asked["verb"], asked["group"], resource) not in self.denies
        return self.failure or {"status": {"allowed": allowed}}

    async def _sleep(self, seconds):
        self._sleeps.put_nowait(seconds)
        await self._waking.get()

    async def run(self):
        await self._waking.get()
        await self.check.run()

    async def step(self):
        """Runs one check. Returns what is missing, and the time until the next."""
        self._waking.put_nowait(None)
        seconds = await asyncio.wait_for(self._sleeps.get(), 30)
        return self.check.missing, seconds


@pytest.fixture
async def authorizer():
    authorizer = Authorizer()
    running = asyncio.create_task(authorizer.run())
    yield authorizer
    running.cancel()


async def test_at_the_start_a_denial_counts_at_once_and_ends_with_the_grant(authorizer):
    authorizer.denies = {NOMINATE, LIST_NODES}
    assert await authorizer.step() == ([LIST_NODES, NOMINATE], RETRY_SECONDS)
    authorizer.denies = {NOMINATE}
    assert await authorizer.step() == ([NOMINATE], RETRY_SECONDS)
    assert not authorizer.check.passed.is_set()
    authorizer.denies = set()
    assert await authorizer.step() == ([], RECHECK_SECONDS)
    assert authorizer.check.passed.is_set()


async def test_a_permission_is_revoked_only_by_denials_in_a_row(authorizer):
    for _ in range(2):
        authorizer.denies = set()
        assert await authorizer.step() == ([], RECHECK_SECONDS)
        authorizer.denies = {NOMINATE}
        for _ in range(DENIALS_TO_REVOKE - 1):
            assert await authorizer.step() == ([], RETRY_SECONDS)
    assert await authorizer.step() == ([NOMINATE], RETRY_SECONDS)
    authorizer.denies = {LIST_NODES}  # It is not ready in between.
    assert await authorizer.step() == ([LIST_NODES], RETRY_SECONDS)


@pytest.mark.parametrize("failure", FAILURES, ids=str)
@pytest.mark.parametrize("missing", [[], [NOMINATE]])
async def test_a_check_without_an_answer_changes_nothing(authorizer, failure, missing):
    authorizer.denies = set(missing)
    await authorizer.step()
    authorizer.failure = failure
    for _ in range(DENIALS_TO_REVOKE + 1):
        assert await authorizer.step() == (missing, RETRY_SECONDS)


async def test_the_permission_to_ask_is_named_too(authorizer):
    authorizer.failure = ApiError(403, "selfsubjectaccessreviews is forbidden")
    assert await authorizer.step() == ([TO_REVIEW], RETRY_SECONDS)
    authorizer.failure = None
    assert await authorizer.step() == ([], RECHECK_SECONDS)


@pytest.mark.parametrize(("ignored", "verbs"), [((), ["list", "watch"]), ("*", [])])
def test_the_csi_kinds_are_needed_unless_every_driver_is_ignored(ignored, verbs):
    needed = World(ignored_drivers=frozenset(ignored)).service.permissions()
    for resource in ("csidrivers", "csistoragecapacities"):
        assert sorted(each.verb for each in needed if each.resource == resource) == verbs


def test_the_lease_is_needed_by_its_name():
    needed = World(lease="kube-system/ours").service.permissions()
    assert sorted(str(each) for each in needed if each.resource == "leases") == [
        "list leases kube-system/ours",
        "watch leases kube-system/ours",
    ]
