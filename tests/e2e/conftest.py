import asyncio

import pytest

from extender.sandbox import crds, objects
from extender.sandbox.control_plane import ControlPlane
from extender.sandbox.programs import find_programs
from tests.support.cluster import borrowed
from tests.support.installed import site_with
from tests.support.kubectl import install
from tests.support.terminal import terminal


@pytest.fixture(scope="session")
def programs():
    return asyncio.run(find_programs(None, print))


@pytest.fixture(scope="session")
def shared_plane(programs, tmp_path_factory):
    async def start(plane):
        await plane.start()
        install(plane)
        async with plane.api() as api:
            await crds.install(api)
            await api.create(objects.new("PriorityClass", "urgent", value=1000))

    with ControlPlane(programs, tmp_path_factory.mktemp("plane")) as plane:
        asyncio.run(start(plane))
        yield plane


@pytest.fixture
async def cluster(shared_plane):
    async with borrowed(shared_plane) as cluster:
        yield cluster


@pytest.fixture
async def bare_plane(programs, tmp_path):
    """A control plane of the test's own, with no CRDs."""
    with ControlPlane(programs, tmp_path) as plane:
        await plane.start()
        install(plane)
        yield plane


@pytest.fixture
def run(cluster):
    return terminal(cluster.plane)


@pytest.fixture
async def site(programs, tmp_path):
    async with site_with(programs, tmp_path) as site:
        yield site
