import asyncio
import itertools

import pytest

from extender.errors import CommandError
from extender.kube.client import ApiError
from extender.kube.resources import PODS
from extender.moves.api import Api
from extender.moves.lock import DURATION, Lock
from extender.sandbox.objects import merged
from tests.support.world import ManualClock


class StandInServer:
    """Holds one Lease, and refuses a write that rests on an older version of it."""

    def __init__(self):
        self.lease, self.clock, self.deleted = None, ManualClock(), []
        self.meanwhile = None
        """Runs whenever a command waits."""
        self._versions = itertools.count(1)

    async def get(self, _path):
        lease = self.lease
        await asyncio.sleep(0)
        if not lease:
            raise ApiError(404, "not found")
        return lease

    async def apply(self, _path, _body):
        self.lease = self.lease or {"metadata": {"resourceVersion": str(next(self._versions))}}
        return self.lease

    async def merge_patch(self, _path, body):
        current = self.lease or {"metadata": {}}
        if body["metadata"].get("resourceVersion") != current["metadata"].get("resourceVersion"):
            raise ApiError(409, "conflict")
        version = {"metadata": {"resourceVersion": str(next(self._versions))}}
        self.lease = merged(merged(current, body), version)

    async def delete(self, path, _uid):
        self.deleted.append(path)

    def lock(self, command):
        async def sleep(seconds):
            self.clock.now += seconds
            await (self.meanwhile() if self.meanwhile else asyncio.sleep(0))

        return Lock(self, command, self.clock, sleep)


@pytest.fixture
def server():
    return StandInServer()


async def take(lock):
    async with lock.held(print):
        await asyncio.sleep(0)


async def test_a_running_command_keeps_others_out_and_one_that_has_ended_delays_nobody(server):
    first = server.lock("first")
    server.meanwhile = first.confirm
    async with first.held(print):
        with pytest.raises(CommandError, match=r"`first` on .* is moving"):
            await take(server.lock("second"))
    before = server.clock.now
    await take(server.lock("second"))
    assert server.clock.now == before


@pytest.mark.parametrize("used_before", [False, True])
async def test_one_of_two_that_start_together_wins(server, used_before):
    if used_before:
        await take(server.lock("earlier"))
    both = (take(server.lock(name)) for name in "ab")
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    assert [type(each) for each in outcomes] == [type(None), CommandError]


async def test_a_silent_command_is_replaced_and_writes_nothing_when_it_wakes(server, monkeypatch):
    monkeypatch.setattr("extender.moves.api.Lock", lambda _, command: server.lock(command))
    api, before = Api(server, 1, print), server.clock.now
    async with api.exclusively("suspended"):
        await take(server.lock("second"))
        assert server.clock.now - before == DURATION
        with pytest.raises(CommandError, match="took over"):
            await api.delete(PODS, "default/db-0", "uid")
    assert server.deleted == []


async def test_a_command_that_was_merely_busy_goes_on(server):
    lock = server.lock("busy")
    async with lock.held(print):
        before = server.lease
        server.clock.now += 10 * DURATION
        await lock.confirm()
        assert server.lease["metadata"] != before["metadata"]
