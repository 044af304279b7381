import pytest

from tests.support.moves import Site


@pytest.fixture
def site():
    """Nodes a, b and c have 4 CPUs and 100Gi of HDD each."""
    site = Site()
    for name in "abc":
        site.add_node(name)
    return site
