"""Reads a node's capacity annotation, such as `local-path=500Gi,fast=1Ti`."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

from extender.kube.quantity import parse_quantity
from extender.pods.volumes.volume import LARGEST_FIGURE

SMALLEST_SIZE = 2**20
"""Below this, a size other than 0 has probably lost its unit."""
_CLASS_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True, slots=True)
class ClassSizes:
    by_class: Mapping[str, int]
    """Every StorageClass that it names. If there is a problem, each has the size 0."""
    problem: str = ""


@functools.lru_cache(maxsize=1024)
def parse_sizes(annotation: str) -> ClassSizes:
    sizes: dict[str, int] = {}
    problems = []
    for entry in filter(None, map(str.strip, annotation.split(","))):
        name, equals, size = map(str.strip, entry.partition("="))
        if name in sizes:
            problems.append(f"it names {name[:80]!r} twice")
        sizes[name] = 0
        if not equals or not _CLASS_NAME.fullmatch(name):
            problems.append(f"{entry[:80]!r} is not like local-path=500Gi")
            continue
        try:
            sizes[name] = _parse_size(size)
        except ValueError as error:
            problems.append(str(error))
    return ClassSizes(dict.fromkeys(sizes, 0), problems[0]) if problems else ClassSizes(sizes)


def _parse_size(text: str) -> int:
    size = parse_quantity(text)
    if size and not SMALLEST_SIZE <= size <= LARGEST_FIGURE:
        raise ValueError(f"{text[:80]!r} is neither 0 nor a size from 1Mi to 4Pi")
    return size
