"""OpenEBS LVM: a class may match several volume groups, and each volume has to fit in one."""

import functools
import re
from collections.abc import Iterable, Mapping

Groups = Mapping[str, int]
"""One node's free bytes, by volume group."""
Request = tuple[str, int]
"""A class's pattern, and a volume's size."""


@functools.lru_cache(maxsize=4096)
def _matches(pattern: str, group: str) -> bool:
    try:
        return bool(re.search(pattern, group))
    except re.error:
        return False


def matching(pattern: str, groups: Groups) -> list[str]:
    return [name for name in groups if _matches(pattern, name)]


def names_one_group(pattern: str) -> bool:
    return bool(re.fullmatch(r"\^[-\w.]+\$", pattern))


def fit_after(groups: Groups, earlier: Iterable[Request], requests: Iterable[Request]) -> bool:
    """Whether all the requests fit, once those of the earlier ones that fit are made."""
    free = dict(groups)
    for each in earlier:
        _allocate(free, *each)
    return all(_allocate(free, *each) for each in sorted(requests, key=lambda each: -each[1]))


def _allocate(free: dict[str, int], pattern: str, size: int) -> bool:
    """The node's agent takes the matching group with the least free space that fits."""
    fitting = [name for name in matching(pattern, free) if free[name] >= size]
    if fitting:
        free[min(fitting, key=free.__getitem__)] -= size
    return bool(fitting)
