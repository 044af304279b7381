import pytest

from extender.kube.client import UNREACHABLE, ApiError
from extender.kube.election import Election
from extender.sandbox.objects import merged
from tests.support.world import ManualClock


class OneLease:
    def __init__(self):
        self.lease, self.version, self.failure = None, 0, None

    async def get(self, _path):
        if self.failure or not self.lease:
            raise self.failure or ApiError(404, "not found")
        return self.lease

    async def create(self, _path, body):
        self.version += 1
        self.lease = merged(body, {"metadata": {"resourceVersion": str(self.version)}})

    async def merge_patch(self, path, patch):
        if patch["metadata"]["resourceVersion"] != str(self.version):
            raise ApiError(409, "conflict")
        await self.create(path, merged(self.lease, patch))


@pytest.fixture
async def rivals():
    api, clock = OneLease(), ManualClock()
    first, second = (Election(api, "default/lease", 15, clock) for _ in range(2))

    async def after(seconds, *stepping):
        clock.now += seconds
        for each in stepping:
            await each.step()
        return first.leading, second.leading

    assert await after(0, first, second) == (True, False)
    return api, first, second, after


async def test_a_leader_that_renews_keeps_the_lease(rivals):
    _, first, second, after = rivals
    assert {await after(5, first, second) for _ in range(10)} == {(True, False)}


async def test_a_leader_that_is_cut_off_stops_well_before_another_starts(rivals):
    api, first, second, after = rivals
    api.failure = ApiError(UNREACHABLE, "no route")
    assert await after(6, first) == (True, False)
    assert first.problem == "cannot use Lease default/lease: no route"
    api.failure = None
    assert await after(1, second) == await after(7.5, second) == (False, False)
    assert await after(0.5, second, first) == (False, True)
    assert not first.problem


async def test_only_the_leader_s_resigning_frees_the_lease(rivals):
    _, first, second, after = rivals
    await second.resign()
    assert await after(0, second) == (True, False)
    await first.resign()
    assert await after(0, second) == (False, True)


async def test_deleting_the_lease_does_not_make_two_leaders(rivals):
    api, first, second, after = rivals
    api.lease = None
    assert await after(1, second, first, second) == (True, False)
    api.lease = None
    assert await after(1, second) == (True, False)
    assert await after(15, second) == (False, True)


async def test_of_two_that_find_it_expired_one_wins(rivals):
    api, first, second, after = rivals
    read = api.get

    async def outrun(path):
        lease = await read(path)
        api.get = read
        await first.step()
        return lease

    api.get = outrun
    assert await after(20, second) == (True, False)
    assert not second.problem


async def test_an_instance_that_is_not_ready_neither_takes_nor_keeps_the_lease():
    api, clock, ready = OneLease(), ManualClock(), False
    unwell = Election(api, "default/lease", 15, clock, lambda: ready)
    standby = Election(api, "default/lease", 15, clock)
    await unwell.step()
    assert api.lease is None
    ready = True
    await unwell.step()
    assert unwell.leading
    ready = False
    for _ in range(5):
        clock.now += 4
        await unwell.step()
        await standby.step()
    assert (unwell.leading, standby.leading) == (False, True)
