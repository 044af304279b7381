"""JSON taken apart at its brackets, so that each piece is decoded, or fails, by itself.

The API server stores what orjson refuses: nesting 10,000 deep, and bytes that are not UTF-8.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from extender.kube.fields import Undecodable

Text = bytes | bytearray | memoryview

CHUNK = 2**18
MOST_BRACKETS = 2_000_000
MOST_MEMBERS = 100_000
LARGEST_SHELL = 2**22
"""Bytes of one list or object, without the lists and objects in it."""
SALVAGE_LEVELS = 5
"""Down to the fields of an item's metadata, in a list."""


class Malformed(ValueError):
    """It is not JSON."""


class TooLarge(ValueError):
    """It has more pieces than we take apart."""


class _Scanner:
    """Finds the brackets outside strings, in text that comes a chunk at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._quotes = 0
        self._escaped = False

    def brackets(self, chunk: bytes, deepest: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Their places and their levels. The outermost pair has level 1."""
        if self._escaped:
            chunk = b"_" + chunk[1:]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = chunk.endswith(b"\\")
        letters = np.frombuffer(chunk, np.uint8)
        folded = letters | 32  # Square brackets become curly ones.
        (quotes,) = (letters == ord('"')).nonzero()
        (places,) = ((folded == ord("{")) | (folded == ord("}"))).nonzero()
        places = places[(quotes.searchsorted(places) + self._quotes) % 2 == 0]
        self._quotes += len(quotes)
        closes = folded[places] == ord("}")
        depths = self.depth + (1 - 2 * closes).cumsum()
        self.depth = int(depths[-1]) if len(depths) else self.depth
        levels = depths + closes
        return places[levels <= deepest], levels[levels <= deepest]


class ItemSplitter:
    """Cuts the items out of a list such as `{"items": [{}, {}]}` while it arrives."""

    def __init__(self) -> None:
        self.envelope = bytearray()
        """The rest, with a 0 for each item."""
        self._scanner = _Scanner()
        self._item: list[bytes] | None = None
        self._in_list = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The items that this chunk completes."""
        items, start = [], 0
        places, levels = self._scanner.brackets(chunk, deepest=3)
        for place, level in zip(places.tolist(), levels.tolist(), strict=True):
            if level < 3:
                self._in_list = chunk[place] == ord("[")
            elif self._item is not None:
                items.append(b"".join([*self._item, chunk[start : place + 1]]))
                self._item, start = None, place + 1
            elif self._in_list:
                self.envelope += chunk[start:place] + b"0"
                self._item, start = [], place
        if self._item is None:
            self.envelope += chunk[start:]
        else:
            self._item.append(chunk[start:])
        return items


@dataclass(frozen=True, slots=True)
class Piece:
    """A list or an object that has not been decoded."""

    text: memoryview
    _start: int
    _level: int
    _places: NDArray[np.intp]
    """Of the brackets inside it, counted as `_start` is."""
    _levels: NDArray[np.intp]

    @property
    def is_list(self) -> bool:
        return self.text[0] == ord("[")

    def opened(self) -> Any:
        """Its members, with a Piece for each list or object. Raises Malformed and TooLarge."""
        shell, pieces = self._shell()
        members = _loads(shell)
        for key in range(len(members)) if type(members) is list else members:
            if type(members[key]) is list:
                members[key] = pieces[members[key][0]]
        return members

    def _shell(self) -> tuple[bytes, list[Piece]]:
        """Its text with `[0]`, `[1]` and so on for the pieces in it."""
        (ends,) = (self._levels == self._level + 1).nonzero()
        if len(ends) > 2 * MOST_MEMBERS:
            raise TooLarge(f"a list or an object has over {MOST_MEMBERS:,} members")
        parts: list[Text] = []
        pieces: list[Piece] = []
        done = 0
        for first, last in ends.reshape(-1, 2).tolist():
            start = int(self._places[first])
            begin, end = start - self._start, int(self._places[last]) - self._start + 1
            parts += self.text[done:begin], b"[%d]" % len(pieces)
            inside = self._places[first + 1 : last], self._levels[first + 1 : last]
            pieces.append(Piece(self.text[begin:end], start, self._level + 1, *inside))
            done = end
        parts.append(self.text[done:])
        if sum(map(len, parts)) > LARGEST_SHELL:
            raise TooLarge(f"a list or an object has over {LARGEST_SHELL:,} bytes of its own")
        return b"".join(parts), pieces


def outline(text: Text, deepest: int) -> Any:
    """A Piece, unless it is a single value. Those above level `deepest` can be opened.

    Raises Malformed and TooLarge.
    """
    view, scanner = memoryview(text), _Scanner()
    places, levels, count = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)], 0
    for start in range(0, len(view), CHUNK):
        found, their_levels = scanner.brackets(bytes(view[start : start + CHUNK]), deepest)
        if (count := count + len(found)) > MOST_BRACKETS:
            raise TooLarge(f"its outer levels have over {MOST_BRACKETS:,} brackets")
        places.append(found + start)
        levels.append(their_levels)
    whole = Piece(view, 0, 0, np.concatenate(places), np.concatenate(levels))
    if scanner.depth or (whole._levels < 1).any():
        raise Malformed("its brackets do not match")
    shell, pieces = whole._shell()
    value = _loads(shell)
    return pieces[0] if pieces else value


def salvage(text: Text) -> Any:
    """Decodes it, with an Undecodable in place of each part that fails."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        return _salvaged(outline(text, SALVAGE_LEVELS))
    except (Malformed, TooLarge) as error:
        return Undecodable(str(error))


def _salvaged(value: Any) -> Any:
    if not isinstance(value, Piece):
        return value
    try:
        return orjson.loads(value.text)
    except orjson.JSONDecodeError as error:
        failure = Undecodable(error.msg)
    try:
        members = value.opened() if value._level < SALVAGE_LEVELS else None
    except (Malformed, TooLarge):
        return failure
    if type(members) is list:
        return [_salvaged(each) for each in members]
    if members:
        members.pop("managedFields", None)  # The usual cause, and nothing reads it.
        return {key: _salvaged(each) for key, each in members.items()}
    return failure


def _loads(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Malformed(error.msg) from error
