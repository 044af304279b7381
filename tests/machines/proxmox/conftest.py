import contextlib

import pytest

from tests.support.proxmox import StandInProxmox, placer_for


@pytest.fixture
async def pve(aiohttp_server):
    return await StandInProxmox().serve(aiohttp_server)


@pytest.fixture
async def start(pve, aiohttp_client, tmp_path):
    """Each call is like another process on the same state file."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            settings = {"url": pve.url, "state": tmp_path / "state.db"} | settings
            return await stack.enter_async_context(placer_for(aiohttp_client, **settings))

        yield start


@pytest.fixture
async def placer(start):
    return await start()
