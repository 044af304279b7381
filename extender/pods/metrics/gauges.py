"""The names, labels and meanings of the metrics that describe the cluster."""

from collections.abc import Mapping
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily


class GaugeSpec(NamedTuple):
    name: str
    labels: tuple[str, ...]
    meaning: str

    def empty_family(self) -> GaugeMetricFamily:
        return GaugeMetricFamily(self.name, self.meaning, labels=self.labels)


POOL_BYTES = GaugeSpec(
    "extender_pool_bytes",
    ("node", "pool", "state"),
    "A pool's used, reserved and free bytes. Free bytes are unavailable while it is not Ready.",
)
CLASS_BYTES = GaugeSpec(
    "extender_class_bytes", ("pool", "state"), "The same bytes, summed over all pools of a class."
)
CLASS_POOLS = GaugeSpec(
    "extender_class_pools",
    ("pool", "state"),
    "The pools of a class that are ready, unavailable, or ready but unsized.",
)
THIN_WRITTEN = GaugeSpec(
    "extender_thin_pool_written_ratio",
    ("node", "pool"),
    "The share of a thin pool's real data or metadata space that is in use, whichever is higher.",
)
LARGEST_CLAIM = GaugeSpec(
    "extender_largest_claim_bytes",
    ("storage_class",),
    "The largest new claim that fits on a node that is Ready and not cordoned.",
)
PENDING_PODS = GaugeSpec(
    "extender_pending_pods", ("cause",), "Pods that wait, by the cause that `pending` gives."
)
PENDING_BYTES = GaugeSpec(
    "extender_pending_bytes",
    ("pool",),
    "What the waiting pods' new claims would take, with replicas, and is not reserved on a node.",
)
STRANDED_PODS = GaugeSpec(
    "extender_stranded_pods", ("node",), "Pods that need the data of a NotReady or deleted node."
)
MOVE_STEPS = GaugeSpec(
    "extender_move_steps",
    ("command", "node", "state"),
    "Planned and started steps of a drain, recovery or rebalance, by the node that they leave.",
)
MIGRATING = GaugeSpec(
    "extender_migrating_volumes", ("volume",), "1 for each volume that its driver is migrating."
)
AGE = GaugeSpec(
    "extender_survey_age_seconds", (), "The age of the oldest of the figures about the cluster."
)

ALL = (
    *(POOL_BYTES, CLASS_BYTES, CLASS_POOLS, THIN_WRITTEN, LARGEST_CLAIM),
    *(PENDING_PODS, PENDING_BYTES, STRANDED_PODS, MOVE_STEPS, MIGRATING, AGE),
)

Readings = dict[GaugeSpec, Mapping[tuple[str, ...], float]]
"""Each gauge's values, keyed by the values of its labels."""

OTHERS = "(others)"
"""In place of a name: the sum of those that have no series of their own."""
MOST_NAMED = 50
"""Nodes with stranded pods, nodes that a command empties, and migrating volumes."""


def named_or_other(counts: Mapping[str, int]) -> dict[str, str]:
    """The label for each name: itself if its count is among the highest, or else OTHERS."""
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    return {name: name if rank < MOST_NAMED else OTHERS for rank, name in enumerate(ranked)}
