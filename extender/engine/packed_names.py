"""Many names, kept as the JSON that they came in, without an object for each."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import orjson
from numpy.typing import NDArray

FEWEST = 400
"""For fewer names than this, a list is faster."""
QUOTE, COMMA, SPACE = b'", '


class PackedNames(Sequence[str]):
    """Hot paths test for it with `type`, since `isinstance` of an abstract class is slow."""

    def __init__(self, json: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> None:
        self.json = json
        self.starts = starts
        self.ends = ends

    @classmethod
    def of(cls, json: bytes) -> Self | None:
        """None unless it is `["a","b"]` exactly: many ASCII strings, no escapes or blanks."""
        if len(json) < FEWEST * len('"",') or json[:2] + json[-2:] != b'[""]' or b"\\" in json:
            return None
        letters = np.frombuffer(json, np.int8)  # Signed, so that what is not ASCII is negative.
        (quotes,) = (letters == QUOTE).nonzero()
        if len(quotes) < 2 * FEWEST or len(quotes) % 2 or letters[letters.argmin()] < SPACE:
            return None
        starts, ends = quotes[::2] + 1, quotes[1::2]
        after = ends[:-1] + 1
        if np.count_nonzero((starts[1:] - after != 2) | (letters.take(after) != COMMA)):
            return None
        return cls(json, starts, ends)

    @cached_property
    def _unpacked(self) -> list[str]:
        names: list[str] = orjson.loads(self.json)
        return names

    def where(self, keep: NDArray[np.bool_]) -> Sequence[str]:
        (places,) = keep.nonzero()
        if len(places) < FEWEST:
            spans = zip(self.starts[places].tolist(), self.ends[places].tolist(), strict=True)
            return [self.json[start:end].decode() for start, end in spans]
        widths = self.ends - self.starts + len('"",')
        letters = np.frombuffer(self.json, np.uint8, offset=1)[keep.repeat(widths)]
        kept = widths[places]
        ends = kept.cumsum() - 1
        return PackedNames(b"[%b]" % letters[:-1].tobytes(), ends - kept + len('"",'), ends)

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._unpacked)

    def __getitem__(self, at: Any) -> Any:
        return self._unpacked[at]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PackedNames):
            return self.json == other.json
        return isinstance(other, list) and self.json == orjson.dumps(other)


def those_of(names: Sequence[str], keep: NDArray[np.bool_]) -> Sequence[str]:
    if type(names) is PackedNames:
        return names.where(keep)
    return list(itertools.compress(names, keep.tobytes()))
