"""A pod's affinity and tolerations, in a form that can be compared and copied."""

import functools
from typing import NamedTuple, Self

import orjson

from extender.pods.cluster.interning import MOST_SHARED

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class AffinityAndTolerations(NamedTuple):
    """A pod's affinity and tolerations, as JSON with sorted keys. Each is empty if not set."""

    affinity: str = ""
    tolerations: str = ""

    def over(self, other: Self) -> Self:
        return type(self)(self.affinity or other.affinity, self.tolerations or other.tolerations)


def affinity_and_tolerations(
    affinity: str | bytes, tolerations: str | bytes
) -> AffinityAndTolerations:
    read = _shared if len(affinity) + len(tolerations) <= MOST_SHARED else _shared.__wrapped__
    return read(affinity, tolerations)


@functools.lru_cache(maxsize=4096)
def _shared(affinity: str | bytes, tolerations: str | bytes) -> AffinityAndTolerations:
    """Cached so that the pods and claims of one workload share one copy."""
    return AffinityAndTolerations(_canonical(affinity), _canonical(tolerations))


def _canonical(text: str | bytes) -> str:
    try:
        value = orjson.loads(text)
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode() if value else ""
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return str(text)
