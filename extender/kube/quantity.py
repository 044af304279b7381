"""Kubernetes quantities, read exactly."""

import functools
import math
import re
from fractions import Fraction

_SUFFIXES = {
    **{
        suffix: Fraction(1000) ** power
        for power, suffix in enumerate(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], start=-3)
    },
    **{f"{letter}i": Fraction(1024**power) for power, letter in enumerate("KMGTPE", start=1)},
}
# The digit limits keep a hostile exponent from costing minutes of arithmetic.
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d{1,64}(?:\.\d{0,64})?|\.\d{1,64}))"
    r"(?:[eE](?P<exponent>[+-]?\d{1,3})|(?P<suffix>[KMGTPE]i|[numkMGTPE]?))",
    re.ASCII,
)


@functools.lru_cache(maxsize=1024)
def parse_quantity(text: str, scale: int = 1) -> int:
    """The value of a quantity such as `1.5Gi` times `scale`, rounded up as Kubernetes does."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text[:80]!r} is not a quantity such as 10Gi or 500M")
    exponent = match["exponent"]
    unit = Fraction(10) ** int(exponent) if exponent else _SUFFIXES[match["suffix"]]
    return math.ceil(Fraction(match["number"]) * unit * scale)


@functools.lru_cache(maxsize=1024)
def format_bytes(size: int) -> str:
    """A size for people, in the largest binary unit that it reaches."""
    for letter in "EPTGMK":
        unit = int(_SUFFIXES[f"{letter}i"])
        if size >= unit:
            whole, hundredths = divmod(-(-size * 100 // unit), 100)
            return f"{whole}.{hundredths:02}".rstrip("0").rstrip(".") + f"{letter}i"
    return f"{size} bytes"


def format_exactly(size: int) -> str:
    """A size as one writes it in a manifest."""
    units = ((int(_SUFFIXES[suffix]), suffix) for suffix in ("Ti", "T", "Gi", "G", "Mi", "M"))
    return next((f"{size // unit}{name}" for unit, name in units if not size % unit), str(size))
