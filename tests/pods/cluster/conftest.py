import pytest

from tests.support.model import small_cluster


@pytest.fixture
def world():
    return small_cluster()
