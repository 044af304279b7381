"""Scores, in integer arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from extender.engine.nodes import NodeIndex, Values

TOP_SCORE = 10
WHOLE = 10**9
"""Shares are counted in billionths: whole percents would tie every large pool for a small claim."""


def share_left(free: Values, wanted: Values) -> Values:
    """What remains after taking `wanted`, as a share of the largest `free`, itself below 2**33."""
    share: Values = np.maximum(free - wanted, 0) * WHOLE // max(free[free.argmax()], 1)
    return share


def ranked(keys: Mapping[str, tuple[Any, ...]], index: NodeIndex) -> Values:
    """Each node's place among the distinct keys, for an order that no one number gives."""
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    ranking = np.zeros(len(index), np.int64)
    ranking[index.positions(list(keys))] = [places[key] for key in keys.values()]
    return ranking


class Ranking(NamedTuple):
    values: Values
    proportional: bool = False
    """A small lead is worth little. Otherwise the worst gets nothing, however close it is."""

    def graded(self, top: int = TOP_SCORE) -> Values:
        """From 0 to `top`, which only the best get. If all are equal, all get 0."""
        values = self.values
        worst, best = int(values[values.argmin()]), int(values[values.argmax()])
        floor = 0 if self.proportional and worst < best else worst
        excess = max((best - floor).bit_length() - 32, 0)  # Or the product overflows.
        if floor or excess:
            values, best = (values - floor) >> excess, (best - floor) >> excess
        return values * top // max(best, 1)


def merge(rankings: Sequence[Ranking]) -> Ranking:
    """One ranking from several of the same nodes, each with an equal say."""
    if len(rankings) == 1:
        return rankings[0]
    summed = np.sum([ranking.graded(WHOLE) for ranking in rankings], axis=0)
    return Ranking(summed, any(ranking.proportional for ranking in rankings))
