"""Recognises a pod that kube-scheduler sends as one that the watch has brought already."""

import contextlib
import weakref
from collections.abc import Iterator

import orjson
from cachetools import FIFOCache

from extender.kube.fields import Fields, Json
from extender.pods.pod import Pod, read_pod

REMEMBERED = 5_000
"""At least so many of the latest waiting pods, each in up to two forms."""


class KnownPods:
    """By the hash of their whole JSON, so a pod that differs in any byte is read afresh."""

    def __init__(self) -> None:
        # Weakly, or the past states of one large pod could fill our memory.
        self._by_hash: FIFOCache[int, weakref.ref[Pod]] = FIFOCache(2 * REMEMBERED)

    def read(self, raw: Fields) -> Pod:
        pod = read_pod(raw)
        if pod.waiting:
            with contextlib.suppress(orjson.JSONEncodeError):
                for form in _as_sent(raw.data):
                    self._by_hash[hash(form)] = weakref.ref(pod)
        return pod

    def find(self, sent: bytes) -> Pod | None:
        known = self._by_hash.get(hash(sent))
        return known() if known else None


def _as_sent(watched: Json) -> Iterator[bytes]:
    """kube-scheduler drops the kind, and its later versions drop the managed fields too."""
    pod = watched.copy()
    pod.pop("kind", None)
    pod.pop("apiVersion", None)
    yield orjson.dumps(pod)
    pod["metadata"] = pod["metadata"].copy()
    if pod["metadata"].pop("managedFields", None):
        yield orjson.dumps(pod)
