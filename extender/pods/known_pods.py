"""Recognises a pod that kube-scheduler sends as one that the watch has brought already."""

import contextlib
import weakref
from collections.abc import Iterator

import orjson

from extender.kube.fields import Fields, Json
from extender.pods.pod import Pod, read_pod

REMEMBERED = 5_000
"""At least so many of the latest waiting pods, and at most twice that."""


class KnownPods:
    """By the hash of their whole JSON, so a pod that differs in any byte is read afresh."""

    def __init__(self) -> None:
        # Weakly, or the past states of one large pod could fill our memory.
        self._newer: dict[int, weakref.ref[Pod]] = {}
        self._older: dict[int, weakref.ref[Pod]] = {}
        self._count = 0

    def read(self, raw: Fields) -> Pod:
        pod = read_pod(raw)
        if pod.waiting:
            if self._count % REMEMBERED == 0:
                self._older, self._newer = self._newer, {}
            self._count += 1
            with contextlib.suppress(orjson.JSONEncodeError):
                for form in _as_sent(raw.data):
                    self._newer[hash(form)] = weakref.ref(pod)
        return pod

    def find(self, sent: bytes) -> Pod | None:
        fingerprint = hash(sent)
        known = self._newer.get(fingerprint) or self._older.get(fingerprint)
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
