"""Help for a mistyped name."""

import difflib
import heapq
import itertools
from collections.abc import Iterable

# Tenants choose the names, and comparing two can take the square of their length.
LONGEST = 80
MOST_KNOWN = 200
MOST_COMPARED = 5


def _pairs(name: str) -> set[tuple[str, str]]:
    return set(itertools.pairwise(f" {name} "))


def suggestion(
    name: str, known: Iterable[str], cutoff: float = 0.6, most: int | None = MOST_KNOWN
) -> str:
    """`; did you mean …?` with the nearest of the first known names, or nothing if none is near."""
    if len(name) > LONGEST:
        return ""
    considered = itertools.islice(known, most)
    by_letters = {each.lower(): each for each in considered if len(each) <= LONGEST}
    pairs = _pairs(name.lower())
    likely = heapq.nsmallest(MOST_COMPARED, by_letters, key=lambda each: len(pairs ^ _pairs(each)))
    close = difflib.get_close_matches(name.lower(), likely, n=1, cutoff=cutoff)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""
