"""Ranks thin pools by their real space, which can run out while little is provisioned."""

import numpy as np

from extender.engine.nodes import Column
from extender.pods.drivers.hwameistor.pools import lvm_pool
from extender.pods.drivers.hwameistor.records import StorageNode
from extender.pods.volumes.storage import Storage

NEARLY_FULL_PERCENT = 80
"""HwameiStor's node agent warns from the same figure."""
NEARLY_FULL_WEIGHT = 0.01
"""So that a large pool that is nearly full ranks below a small one that is not."""


def score_weight(written_percent: float) -> float:
    unwritten = 1 - written_percent / 100
    return unwritten * NEARLY_FULL_WEIGHT if written_percent >= NEARLY_FULL_PERCENT else unwritten


def update_score_weights(storage: Storage, name: str, node: StorageNode) -> None:
    at = storage.index.add(name)
    for pool_name, pool in node.pools.items():
        if pool.thin_free is not None:
            resource = lvm_pool(pool_name, True).resource
            if resource not in storage.score_weights:
                storage.score_weights[resource] = Column(
                    storage.index, np.float64, keeps_nodes=False
                )
            storage.score_weights[resource].values[at] = score_weight(pool.thin_percent)
