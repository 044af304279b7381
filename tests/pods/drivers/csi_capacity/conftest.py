import pytest

from tests.support.csi import CsiWorld


@pytest.fixture
def world():
    return CsiWorld()
