import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.providers import StandInServer, serving
from tests.support.world import World, scripted_waits

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# `make fuzz`
settings.register_profile(
    "long", settings.get_profile("seeded"), derandomize=False, max_examples=10_000
)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the commands under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def world():
    return World()


@pytest.fixture
async def server():
    async with serving(StandInServer()) as server:
        yield server


@pytest.fixture
def waits(world):
    return scripted_waits(world)
