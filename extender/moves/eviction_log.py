"""What earlier runs of `extender violations --execute` have evicted, so that none repeats itself.

It is one entry for each workload, in a ConfigMap that tenants cannot write. An entry is saved
before its eviction, on condition that no other run has written since this one read.
"""

import hashlib
from http import HTTPStatus

import msgspec
from msgspec import Struct

from extender.errors import CommandError
from extender.kube.client import ApiError, KubeClient
from extender.kube.fields import Fields
from extender.kube.resources import CONFIG_MAPS
from extender.pods.cluster.pod import Pod

CONFIG_MAP = "kube-system/kube-placement-extender-evictions"


class Eviction(Struct, frozen=True, rename="camel"):
    """A workload's latest, with how things stood just before it."""

    pod: str
    uid: str
    owner: str
    at: float
    """Unix time, by the API server's clock."""
    offers: tuple[str, ...]
    """Digests of the names of all that apply to the pod."""
    members: int
    ready: int
    violating: int
    situation: str
    """A digest of the workload's rules, and of where its peers were."""
    count: int
    """Of the workload's evictions since it last went a day without one."""
    settled: bool = False
    """The replacement has been seen to comply, or the situation has changed."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def workload_of(pod: Pod) -> str:
    """The key of its entry."""
    return f"{pod.namespace}.{digest(pod.owner)}"


class EvictionLog:
    def __init__(self, client: KubeClient) -> None:
        self._client = client
        self._version = ""
        self.entries: dict[str, Eviction] = {}

    async def load(self, *, create: bool) -> None:
        """Before the cluster is read, so that what it says is never newer. Raises ApiError."""
        path = CONFIG_MAPS.path(CONFIG_MAP)
        try:
            stored = Fields(await self._client.get(path))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            empty = {"apiVersion": "v1", "kind": CONFIG_MAPS.kind}
            # RBAC can confine an apply to one name, but not a POST.
            stored = Fields(await self._client.apply(path, empty) if create else {})
        self._version = stored.child("metadata").text("resourceVersion")
        for key, text in stored.text_map("data").items():
            try:
                self.entries[key] = msgspec.json.decode(text, type=Eviction)
            except msgspec.DecodeError as error:
                raise CommandError(f"entry {key} of ConfigMap {CONFIG_MAP}: {error}") from error

    async def save(self, key: str, entry: Eviction | None) -> None:
        """None removes it. Raises ApiError and CommandError."""
        text = msgspec.json.encode(entry).decode() if entry else None
        patch = {"metadata": {"resourceVersion": self._version}, "data": {key: text}}
        try:
            stored = Fields(await self._client.merge_patch(CONFIG_MAPS.path(CONFIG_MAP), patch))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            raise CommandError("another `extender violations --execute` is at work") from error
        self._version = stored.child("metadata").text("resourceVersion")
        self.remember(key, entry)

    def remember(self, key: str, entry: Eviction | None) -> None:
        """In memory only."""
        if entry:
            self.entries[key] = entry
        else:
            self.entries.pop(key, None)
