"""Lets the objects of one workload have one copy of their labels and annotations between them."""

import functools
import sys
from collections.abc import Mapping

MOST_SHARED = 4096
"""Characters. A longer text is not cached, where it would outlive its object."""


def shared(mapping: dict[str, str]) -> Mapping[str, str]:
    if not mapping:
        return NOTHING
    size = sum(map(len, mapping)) + sum(map(len, mapping.values()))
    return _interned(*mapping.items()) if size <= MOST_SHARED else mapping


@functools.lru_cache(maxsize=4096)
def _interned(*items: tuple[str, str]) -> Mapping[str, str]:
    return {sys.intern(key): sys.intern(value) for key, value in items}


NOTHING: Mapping[str, str] = _interned()
