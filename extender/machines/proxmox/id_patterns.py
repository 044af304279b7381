"""Lists the vmids that match a regular expression, without trying them one by one.

An id has at most nine digits. For each length, the expression is unfolded into *shapes*: the
digits allowed in each place. The ids of a shape can then be counted off in order.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator

from extender.machines.proxmox.regex_parts import DIGITS, Anchor, Group, Part, Repeat, Single, parse

FIRST_ID, LAST_ID = 100, 999_999_999
MOST_STEPS = 200_000
MOST_SHAPES = 1000
Shape = tuple[str, ...]


class IdPattern:
    def __init__(self, pattern: str) -> None:
        """Raises ValueError if no vmid matches, or if it is too complex to tell."""
        self._steps = 0
        parsed = [parse(pattern)]
        self._shapes: set[Shape] = set()
        for length in range(len(str(FIRST_ID)), len(str(LAST_ID)) + 1):
            # Unanchored: a match may have any digits before and after it.
            starts = {(DIGITS,) * skipped for skipped in range(length + 1)}
            for matched in self._follow(parsed, starts, length):
                first, *rest = matched + (DIGITS,) * (length - len(matched))
                if first != "0":
                    self._shapes.add((first.removeprefix("0"), *rest))
        if not self._shapes:
            raise ValueError(f"matches no vmid from {FIRST_ID} to {LAST_ID}")
        if len(self._shapes) > MOST_SHAPES:
            raise ValueError("is too complex; vmidRange may serve")

    def ids_from(self, lowest: int) -> Iterator[int]:
        """In rising order."""
        merged = heapq.merge(*(_ids_of(shape, lowest) for shape in self._shapes))
        return (vmid for vmid, _ in itertools.groupby(merged))

    def _follow(self, parts: Iterable[Part], prefixes: set[Shape], length: int) -> set[Shape]:
        """What these beginnings of an id become after matching the parts in turn."""
        for part in parts:
            self._steps += len(prefixes) + 1
            if self._steps > MOST_STEPS:
                raise ValueError("is too complex; vmidRange may serve")
            match part:
                case Group(branches):
                    prefixes = set().union(*(self._follow(b, prefixes, length) for b in branches))
                case Repeat():
                    prefixes = self._repeat(part, prefixes, length)
                case Anchor(spelling):
                    places = _places_of(spelling, length)
                    prefixes = {each for each in prefixes if len(each) in places}
                case Single(digits):
                    unfinished = (each for each in prefixes if digits and len(each) < length)
                    prefixes = {(*each, digits) for each in unfinished}
        return prefixes

    def _repeat(self, repeat: Repeat, prefixes: set[Shape], length: int) -> set[Shape]:
        # With more rounds than digits one matches nothing, and that one can be repeated at will.
        for _ in range(min(repeat.fewest, length + 1)):
            prefixes = self._follow([repeat.part], prefixes, length)
        reached, rounds = set(prefixes), repeat.fewest
        while prefixes and rounds < repeat.most:
            prefixes = self._follow([repeat.part], prefixes, length) - reached
            reached |= prefixes
            rounds += 1
        return reached


def _places_of(anchor: str, length: int) -> Iterable[int]:
    if anchor in ("^", r"\A"):
        return [0]
    if anchor in ("$", r"\z"):
        return [length]
    return [0, length] if anchor == r"\b" else range(1, length)


def _ids_of(shape: Shape, lowest: int, prefix: int = 0) -> Iterator[int]:
    if not shape:
        yield prefix
        return
    for digit in shape[0]:
        longer = prefix * 10 + int(digit)
        if (longer + 1) * 10 ** (len(shape) - 1) > lowest:
            yield from _ids_of(shape[1:], lowest, longer)
