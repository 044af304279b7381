"""Help for a mistyped name."""

import difflib
from collections.abc import Iterable


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """`; did you mean …?` with the nearest known name, or nothing if none is near."""
    by_letters = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name[:256].lower(), by_letters, n=1, cutoff=cutoff)
    return f"; did you mean {by_letters[close[0]]}?" if close else ""
