"""The long parts of our replies to kube-scheduler, written without an object per node."""

from collections.abc import Iterable, Sequence
from itertools import starmap

import msgspec
import numpy as np
import orjson
from aiohttp import web

from extender.engine.nodes import Values
from extender.engine.packed_names import PackedNames, those_of
from extender.engine.scores import TOP_SCORE
from extender.kube.fields import Json
from extender.kube.outline import CHUNK

FEWEST_TO_THIN = 300
"""A reply to fewer names lists them all."""
_SPELT = np.array([b"%4d" % score for score in range(-TOP_SCORE, TOP_SCORE + 1)]).view(np.uint32)
_AFTER_NAME = b'","Score":????},{"Host":"'


class _HostScore(msgspec.Struct, rename="pascal", gc=False):
    host: str
    score: int


def name_list(names: Sequence[str]) -> Sequence[str] | orjson.Fragment:
    return orjson.Fragment(names.json) if type(names) is PackedNames else names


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


def host_scores(names: Sequence[str], scores: Values) -> bytes | bytearray:
    """prioritize's reply."""
    # A node left out scores 0, and kube-scheduler spends several microseconds on each that is not.
    if len(scores) >= FEWEST_TO_THIN and np.count_nonzero(scores) < len(scores):
        names, scores = those_of(names, scores != 0), scores[scores != 0]
    return _listing(names, scores)


def relative_scores(names: Sequence[str], scores: Values) -> bytes | bytearray:
    """The same, less the commonest score. Every node's total moves alike, and most go unlisted."""
    commonest = np.bincount(scores, minlength=1).argmax()
    listed = scores != commonest
    return _listing(those_of(names, listed), scores[listed] - commonest)


def _listing(names: Sequence[str], scores: Values) -> bytes | bytearray:
    if type(names) is not PackedNames:
        scored = zip(names, scores.tolist(), strict=True)
        return msgspec.json.encode(list(starmap(_HostScore, scored)))
    reply = bytearray(b'[{"Host":"')
    first_blank = len(reply) - len(b'["') + _AFTER_NAME.index(b"??")
    reply += names.json[2:-2].replace(b'","', _AFTER_NAME)
    reply += b'","Score":????}]'
    growth = len(_AFTER_NAME) - len(b'","')
    blanks = names.ends + np.arange(first_blank, first_blank + growth * len(names), growth)
    from_each_byte = np.ndarray(len(reply) - 3, np.uint32, reply, strides=(1,))
    from_each_byte[blanks] = _SPELT.take(scores + TOP_SCORE)
    return reply
