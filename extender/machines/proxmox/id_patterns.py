"""Lists the vmids that match a regular expression, without trying them one by one.

An id has at most nine digits. For each length, the expression is unfolded into *shapes*: the
digits allowed in each place. The ids of a shape can then be counted off in order.
"""

import heapq
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

FIRST_ID, LAST_ID = 100, 999_999_999
MOST_STEPS = 200_000
MOST_SHAPES = 1000
DIGITS = "0123456789"
Shape = tuple[str, ...]
# RE2's spellings that Python lacks.
_RESPELT = {"[:digit:]": "0-9", r"\z": r"\Z", "(?<": "(?P<"}


class IdPattern:
    def __init__(self, pattern: str) -> None:
        """Raises ValueError if no vmid matches, or if it is too complex to tell."""
        self._steps = 0
        parsed = _parse(pattern)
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

    def _follow(self, parts: Iterable[Any], prefixes: set[Shape], length: int) -> set[Shape]:
        """What these beginnings of an id become after matching the parts in turn."""
        for operation, argument in parts:
            self._steps += len(prefixes) + 1
            if self._steps > MOST_STEPS:
                raise ValueError("is too complex; vmidRange may serve")
            match operation.name:
                case "SUBPATTERN":
                    prefixes = self._follow(argument[-1], prefixes, length)
                case "BRANCH":
                    branches = [self._follow(each, prefixes, length) for each in argument[1]]
                    prefixes = set().union(*branches)
                case "MAX_REPEAT" | "MIN_REPEAT":
                    prefixes = self._repeat(argument, prefixes, length)
                case "AT":
                    places = _places_of(argument.name, length)
                    prefixes = {each for each in prefixes if len(each) in places}
                case _:
                    digits = "".join(d for d in DIGITS if _admits(operation.name, argument, d))
                    unfinished = (each for each in prefixes if digits and len(each) < length)
                    prefixes = {(*each, digits) for each in unfinished}
        return prefixes

    def _repeat(
        self, repeat: tuple[int, int, Any], prefixes: set[Shape], length: int
    ) -> set[Shape]:
        fewest, most, parts = repeat
        # With more rounds than digits one matches nothing, and that one can be repeated at will.
        for _ in range(min(fewest, length + 1)):
            prefixes = self._follow(parts, prefixes, length)
        reached = set(prefixes)
        for _ in range(most - fewest):
            if not (prefixes := self._follow(parts, prefixes, length) - reached):
                break
            reached |= prefixes
        return reached


def _parse(pattern: str) -> Any:
    for theirs, ours in _RESPELT.items():
        pattern = pattern.replace(theirs, ours)
    # Python only warns of the class syntax that it would misread.
    with warnings.catch_warnings(action="error"):
        try:
            return _parser.parse(pattern)
        except (re.error, Warning, OverflowError, RecursionError) as error:
            raise ValueError(f"uses syntax that is not supported for vmids: {error}") from error


def _places_of(anchor: str, length: int) -> Iterable[int]:
    if anchor.startswith("AT_BEGINNING"):
        return [0]
    if anchor.startswith("AT_END"):
        return [length]
    return [0, length] if anchor == "AT_BOUNDARY" else range(1, length)


def _admits(operation: str, argument: Any, digit: str) -> bool:
    match operation:
        case "ANY":
            return True
        case "LITERAL" | "NOT_LITERAL":
            return (chr(argument) == digit) == (operation == "LITERAL")
        case "RANGE":
            return chr(argument[0]) <= digit <= chr(argument[1])
        case "CATEGORY":
            return argument.name in ("CATEGORY_DIGIT", "CATEGORY_WORD", "CATEGORY_NOT_SPACE")
        case "IN":
            negated = argument[0][0].name == "NEGATE"
            return bool(negated) != any(
                _admits(op.name, arg, digit) for op, arg in argument[negated:]
            )
    raise ValueError(f"uses syntax that is not supported for vmids: {operation.lower()}")


def _ids_of(shape: Shape, lowest: int, prefix: int = 0) -> Iterator[int]:
    if not shape:
        yield prefix
        return
    for digit in shape[0]:
        longer = prefix * 10 + int(digit)
        if (longer + 1) * 10 ** (len(shape) - 1) > lowest:
            yield from _ids_of(shape[1:], lowest, longer)
