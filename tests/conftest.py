import pytest
from hypothesis import HealthCheck, settings

from tests.support.providers import StandInServer, serving
from tests.support.world import World

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def server():
    async with serving(StandInServer()) as server:
        yield server
