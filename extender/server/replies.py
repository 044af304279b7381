"""The long parts of our replies to kube-scheduler, written without an object per node."""

from collections.abc import Sequence

import numpy as np
import orjson

from extender.engine.nodes import Values
from extender.engine.packed_names import PackedNames
from extender.engine.scores import TOP_SCORE

_TWO_DIGITS = np.array([b"%2d" % score for score in range(TOP_SCORE + 1)]).view(np.uint16)
_AFTER_NAME = b'","Score":??},{"Host":"'


def name_list(names: Sequence[str]) -> Sequence[str] | orjson.Fragment:
    return orjson.Fragment(names.json) if isinstance(names, PackedNames) else names


def host_scores(names: Sequence[str], scores: Values) -> bytes | bytearray:
    """prioritize's reply."""
    # A node left out scores 0, and kube-scheduler spends several microseconds on each that is not.
    if isinstance(names, PackedNames) and np.count_nonzero(scores) < len(scores):
        names, scores = names.where(scores != 0), scores[scores != 0]
    if not isinstance(names, PackedNames):
        scored = zip(names, scores.tolist(), strict=True)
        return orjson.dumps([{"Host": name, "Score": score} for name, score in scored])
    reply = bytearray(b'[{"Host":"')
    first_blank = len(reply) - len(b'["') + _AFTER_NAME.index(b"??")
    reply += names.json[2:-2].replace(b'","', _AFTER_NAME)
    reply += b'","Score":??}]'
    growth = len(_AFTER_NAME) - len(b'","')
    blanks = names.ends + np.arange(first_blank, first_blank + growth * len(names), growth)
    np.ndarray(len(reply) - 1, np.uint16, reply, strides=(1,))[blanks] = _TWO_DIGITS.take(scores)
    return reply
