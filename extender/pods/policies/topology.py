"""The built-in rule, topology-distance."""

from collections import Counter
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

Place = tuple[str, ...]
"""A region, a zone within one, or a node within both."""


def _zone_and_region(node: Node | None) -> tuple[Place, Place]:
    """Zones in different regions can share a name. A missing label ends its place with ""."""
    labels = node.labels if node else {}
    return (labels.get(REGION, ""), labels.get(ZONE, "")), (labels.get(REGION, ""),)


def limit_of(rule: PolicyRule) -> str:
    """Raises ValueError."""
    return LEVELS[_level("limit", rule.limit or "any")]


def place_of(name: str, node: Node, limit: str) -> Place:
    """Two nodes are within the limit of each other if their places are equal."""
    zone, region = _zone_and_region(node)
    if limit == "any":
        return ()
    if limit == "region" and region[-1]:
        return region
    return zone if limit != "node" and zone[-1] else (*zone, name)


class _PlaceNumbers:
    """A small number for each place that has a node, and 0 for a missing label."""

    def __init__(self) -> None:
        self.highest = 0
        self._numbers: dict[Place, int] = {}
        self._nodes: Counter[Place] = Counter()
        self._free: list[int] = []

    def enter(self, place: Place) -> int:
        if not place[-1]:
            return 0
        if place not in self._numbers:
            self._numbers[place] = self._free.pop() if self._free else self.highest + 1
            self.highest = max(self.highest, self._numbers[place])
        self._nodes[place] += 1
        return self._numbers[place]

    def leave(self, place: Place) -> None:
        if place[-1]:
            self._nodes[place] -= 1
            if not self._nodes[place]:
                del self._nodes[place]
                self._free.append(self._numbers.pop(place))


class Topology:
    def __init__(self, context: Context) -> None:
        self._context = context
        # A number per zone and per region; 0 for a node without the label, which is near no other.
        self._numbers = _PlaceNumbers()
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
            counts = np.bincount(places[at], minlength=self._numbers.highest + 1)
            within.append(np.where(places > 0, counts[places], within[-1]))
        within.append(np.full(len(index), len(peers)))
        steps = np.sum([len(peers) - near for near in within[request:]], axis=0)
        mean_cost = -(-steps * STEP_COST // max(len(peers), 1))
        return np.where(within[limit] == len(peers), mean_cost, -1)

    def _on_node(self, name: str, old: Node | None, new: Node | None) -> None:
        at = self._context.index.add(name)
        zone, region = map(self._numbers.enter, _zone_and_region(new))
        for place in _zone_and_region(old):
            self._numbers.leave(place)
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
