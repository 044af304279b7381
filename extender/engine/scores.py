"""Scores, in integer arithmetic."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from extender.engine.nodes import NodeIndex, Values

TOP_SCORE = 10
WHOLE = 10**9
"""Shares are counted in billionths: whole percents would tie every large pool for a small claim."""


def share_left(free: Values, wanted: Values) -> Values:
    """The share of `free` that remains after taking `wanted`, or 0. `free` is below 2**33."""
    share: Values = np.maximum(free - wanted, 0) * WHOLE // np.maximum(free, 1)
    return share


def ranked(keys: Mapping[str, tuple[Any, ...]], index: NodeIndex) -> Values:
    """Each node's place among the distinct keys, for an order that no one number gives."""
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    ranking = np.zeros(len(index), np.int64)
    ranking[index.positions(list(keys))] = [places[key] for key in keys.values()]
    return ranking


def merge(rankings: Sequence[Values]) -> Values:
    """One ranking from several of the same nodes, each with an equal say."""
    if len(rankings) == 1:
        return rankings[0]
    merged: Values = np.sum([_spread(ranking, WHOLE) for ranking in rankings], axis=0)
    return merged


def stretch(ranking: Values) -> Values:
    """Scores where the worst has 0 and only the best 10."""
    return _spread(ranking, TOP_SCORE)


def _spread(values: Values, top: int) -> Values:
    above_worst: Values = values - values[values.argmin()]
    span = int(above_worst[above_worst.argmax()])
    if excess := max(span.bit_length() - 32, 0):  # Or the product overflows.
        above_worst >>= excess
    return above_worst * top // max(span >> excess, 1)
