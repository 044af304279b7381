"""The built-in rule, topology-distance."""

from collections.abc import Collection

import numpy as np

from extender.engine.nodes import UNKNOWN, Column, Values
from extender.engine.spelling import suggestion
from extender.pods.cluster.nodes import Node
from extender.pods.framework.context import Context
from extender.pods.policies.records import PolicyRule

RULE_NAME = "topology-distance"
LEVELS = ("node", "zone", "region", "any")
STEP_COST = 10
TOPOLOGY = ("topology", "")

ZONE = "topology.kubernetes.io/zone"
REGION = "topology.kubernetes.io/region"


class Topology:
    def __init__(self, context: Context) -> None:
        self._context = context
        # A number per zone and per region; 0 for a node without the label, which is near no other.
        self._numbers: dict[tuple[str, ...], int] = {}
        self._zones = Column(context.index, np.int64)
        self._regions = Column(context.index, np.int64)
        context.nodes.subscribe(self._on_node)

    def costs(self, rule: PolicyRule, peers: Collection[str]) -> Values:
        """Per node: -1 beyond the limit, else by how far peers are beyond the request on average.

        Raises ValueError.
        """
        request = _level("request", rule.request or "node")
        limit = _level("limit", rule.limit or "any")
        index = self._context.index
        at = index.positions(list(peers))
        here = index.nowhere()
        here[at[at != UNKNOWN]] = True
        # The number of peer nodes that are no farther than each level.
        within = [here.astype(np.int64)]
        for column in (self._zones, self._regions):
            places = column.values
            counts = np.bincount(places[at], minlength=len(self._numbers) + 1)
            within.append(np.where(places > 0, counts[places], within[-1]))
        within.append(np.full(len(index), len(peers)))
        steps = np.sum([len(peers) - near for near in within[request:]], axis=0)
        mean_cost = -(-steps * STEP_COST // max(len(peers), 1))
        return np.where(within[limit] == len(peers), mean_cost, -1)

    def _number(self, *place: str) -> int:
        return self._numbers.setdefault(place, len(self._numbers) + 1) if place[-1] else 0

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        at = self._context.index.add(name)
        labels = new.labels if new else {}
        # Zones in different regions can share a name.
        zone = self._number(labels.get(REGION, ""), labels.get(ZONE, ""))
        region = self._number(labels.get(REGION, ""))
        if not old or (zone, region) != (self._zones.values[at], self._regions.values[at]):
            self._zones.values[at], self._regions.values[at] = zone, region
            self._context.signals.emit(TOPOLOGY)


def _level(field: str, value: str) -> int:
    if (level := value.strip()[:40].lower()) in LEVELS:
        return LEVELS.index(level)
    hint = suggestion(value, LEVELS)
    raise ValueError(
        f"{field} {value[:40]!r} of {RULE_NAME} is not node, zone, region or any{hint}"
    )
