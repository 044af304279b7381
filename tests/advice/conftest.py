import orjson
import pytest

from extender.sandbox import objects
from extender.sandbox.objects import GIB
from extender.sandbox.pools import Pool, storage_node
from tests.support.world import NODES, World


@pytest.fixture
def world():
    """Each of three nodes has 4 CPUs and 100Gi of SSD, and `a` has 180Gi of HDD too."""
    world = World()
    for name in NODES:
        pools = {"SSD": Pool(100 * GIB)} | ({"HDD": Pool(180 * GIB)} if name == "a" else {})
        world.add(objects.node(name, "4"), storage_node(name, pools))
    return world


@pytest.fixture
def file(tmp_path):
    """Saves texts and objects as the documents of one file."""

    def save(*documents, name="release.yaml"):
        texts = (
            each if isinstance(each, str) else orjson.dumps(each).decode() for each in documents
        )
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n---\n".join(texts))
        return tmp_path / name

    return save
