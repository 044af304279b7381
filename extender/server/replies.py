"""The long parts of our replies to kube-scheduler."""

from collections.abc import Iterable, Sequence
from itertools import starmap

import msgspec
import numpy as np
import orjson
from aiohttp import web

from extender.engine.nodes import Values, those_of
from extender.kube.fields import Json
from extender.kube.outline import CHUNK

FEWEST_TO_THIN = 300
"""A reply to fewer names lists them all."""


class _HostScore(msgspec.Struct, rename="pascal", gc=False):
    host: str
    score: int


async def stream_nodes(
    request: web.Request, nodes: Iterable[memoryview], rest: Json
) -> web.StreamResponse:
    """filter's reply with whole nodes, which are sent from the request's own bytes."""
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    pending = bytearray(b'{"Nodes":{"items":[')
    for number, node in enumerate(nodes):
        pending += b"," if number else b""
        pending += node
        if len(pending) >= CHUNK:
            await response.write(pending)
            pending = bytearray()
    await response.write_eof(bytes(pending) + b"]}," + orjson.dumps(rest)[1:])
    return response


def host_scores(names: Sequence[str], scores: Values) -> bytes:
    """prioritize's reply."""
    # A node left out scores 0, and kube-scheduler spends several microseconds on each that is not.
    if len(scores) >= FEWEST_TO_THIN and np.count_nonzero(scores) < len(scores):
        names, scores = those_of(names, scores != 0), scores[scores != 0]
    return _listing(names, scores)


def relative_scores(names: Sequence[str], scores: Values) -> bytes:
    """The same, less the commonest score. Every node's total moves alike, and most go unlisted.

    Scores can be negative, outside the protocol's range. kube-scheduler adds them up unchecked.
    """
    commonest = np.bincount(scores, minlength=1).argmax()
    listed = scores != commonest
    return _listing(those_of(names, listed), scores[listed] - commonest)


def _listing(names: Sequence[str], scores: Values) -> bytes:
    scored = zip(names, scores.tolist(), strict=True)
    return msgspec.json.encode(list(starmap(_HostScore, scored)))
