import pytest

from tests.support.moves import Site


@pytest.fixture
def site():
    """Each of three nodes has 4 CPUs and 100Gi of HDD."""
    site = Site()
    for name in "abc":
        site.add_node(name)
    return site
