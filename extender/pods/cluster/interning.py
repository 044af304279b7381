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


def shared_amounts(amounts: Mapping[str, int]) -> Mapping[str, int]:
    return _amounts(*amounts.items()) if sum(map(len, amounts)) <= MOST_SHARED else amounts


@functools.lru_cache(maxsize=4096)
def _amounts(*items: tuple[str, int]) -> Mapping[str, int]:
    return {sys.intern(name): amount for name, amount in items}


def shared_text(text: str) -> str:
    return _text(text) if len(text) <= MOST_SHARED else text


@functools.lru_cache(maxsize=1024)
def _text(text: str) -> str:
    return text


NOTHING: Mapping[str, str] = _interned()
