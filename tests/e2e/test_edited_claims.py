"""Somebody edits our annotations on a claim while its replicas are being steered."""

import orjson
import pytest

from extender.sandbox.outcomes import placed
from tests.support.crowds import claims
from tests.support.waiting import eventually
from tests.support.wishes import HOSTNAME, requiring

AFFINITY = "hwameistor.io/affinity-annotations"
CHOSEN = "scheduling.extender/replica-nodes"


@pytest.mark.parametrize(
    "affinity", [None, requiring(HOSTNAME, "NotIn", "n3")], ids=["no affinity", "its own affinity"]
)
async def test_the_affinity_is_put_back_though_replica_nodes_was_removed(cluster, affinity):
    await cluster.add_nodes(4, 100)
    cluster.storage.working.clear()
    await cluster.start()
    await cluster.submit(claims("c", 1, "10Gi", "mirrored"), affinity=affinity)
    await cluster.selected(1)

    async def affinity_and_our_keys():
        annotations = (await cluster.annotations())["c0"]
        ours = [key for key in annotations if key.startswith("scheduling.extender/")]
        return orjson.loads(annotations.get(AFFINITY, "null")), ours

    confined, ours = await affinity_and_our_keys()
    assert (confined != affinity, CHOSEN in ours) == (True, True)
    removal = {"metadata": {"annotations": {CHOSEN: None}}}
    await cluster.api.patch("PersistentVolumeClaim", "c0", removal)
    cluster.storage.working.set()
    await placed(cluster.api, "c0")

    async def put_back():
        return await affinity_and_our_keys() == (affinity, [])

    await eventually(put_back, "the pod's own affinity to be put back", timeout=20)
